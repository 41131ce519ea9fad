"""The benchmarks of single features measure something, and fail exactly when they miss."""

import pytest

from bench.cpu import adapters, embeddings, offload, speculation, structured


@pytest.fixture
def run(tiny, monkeypatch):
    def run(module, *flags):
        rows = []
        monkeypatch.setattr(module, "table", rows.extend)
        code = module.main(["--model", str(tiny.folder), "--repeats", "1", *flags])
        assert rows and all(value > 0 for row in rows for value in row.figures.values())
        return code, {row.name: row for row in rows}

    return run


def test_every_request_with_an_adapter_is_answered(run):
    code, rows = run(adapters, "--toy")
    assert (code, rows["8 adapters"].problem) == (0, None)


@pytest.mark.parametrize(("seconds", "verdict"), [(1e9, 0), (1e-9, 1)])
def test_embeddings_are_judged_against_the_peer(run, tmp_path, seconds, verdict):
    (peer := tmp_path / "python").write_text(f"#!/bin/sh\necho '[[{seconds}], [[0]]]'\n")
    peer.chmod(0o755)
    code, rows = run(embeddings, "--texts", "5", "--peer", str(peer))
    assert code == verdict
    assert rows["embeddings"].figures["peer_texts_per_s"] == pytest.approx(5 / seconds)


def test_each_workload_of_speculation_has_its_own_target(run, monkeypatch):
    monkeypatch.setattr(speculation, "_GAIN", 1e9)
    monkeypatch.setattr(speculation, "_LOSS", 0)
    code, rows = run(speculation)
    assert (code, [name for name, row in rows.items() if row.problem]) == (1, ["copy and edit"])


@pytest.mark.parametrize(("target", "verdict"), [(0, 0), (1e9, 1)])
def test_structured_outputs_are_judged_against_free_ones(run, monkeypatch, target, verdict):
    monkeypatch.setattr(structured, "TARGET", target)
    code, rows = run(structured, "--tokens", "8")
    assert (code, rows["free"].figures["kept"]) == (verdict, 1)


def test_offloading_is_judged_with_and_without_reuse(run, monkeypatch):
    monkeypatch.setattr(offload, "GAIN", 1e9)
    monkeypatch.setattr(offload, "LOSS", 0)
    code, rows = run(offload, "--cache", "300K", "--host", "0.01")
    assert (code, [name for name, row in rows.items() if row.problem]) == (1, ["conversations"])
