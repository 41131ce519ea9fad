from bench.cpu import adapters, embeddings, speculation, structured


def test_the_adapter_benchmark_runs(tiny, capsys):
    assert adapters.main(["--model", str(tiny.folder), "--toy", "--repeats", "1"]) == 0
    assert "kept" in capsys.readouterr().out


def test_the_embedding_benchmark_runs(tiny, capsys):
    assert embeddings.main(["--model", str(tiny.folder), "--texts", "5", "--repeats", "1"]) == 0
    assert "texts_per_s" in capsys.readouterr().out


def test_the_speculation_benchmark_runs(tiny, capsys):
    speculation.main(["--model", str(tiny.folder), "--repeats", "1"])  # it may miss its targets
    assert "copy and edit" in capsys.readouterr().out


def test_the_structured_output_benchmark_runs(tiny, capsys):
    structured.main(["--model", str(tiny.folder), "--tokens", "8", "--repeats", "1"])
    assert "free beside bound" in capsys.readouterr().out
