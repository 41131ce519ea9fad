"""`aioinfer batch`: as a real process, and in this one with a stand-in for the model."""

import inspect
import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from aioinfer.cli.batch import _Batch
from aioinfer.cli.batch.lines import read_lines
from aioinfer.cli.batch.results import Results
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError, FaultError, UnavailableError
from tests import reference
from tests.lifecycle.faults import inject
from tests.servers import Server, wait_for

GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}


def request(name, url="/v1/completions", **body):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})


def batch(tiny, folder, *flags, env=None):
    files = ["-i", folder / "in.jsonl", "-o", folder / "out.jsonl"]
    return Server("batch", tiny.folder, *files, "--dtype", "float32", *flags, env=env)


def results_in(folder):
    return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]


def test_bad_lines_are_numbered_and_a_second_run_does_only_what_was_mended(tiny, tmp_path):
    hello = [{"role": "user", "content": "é"}]
    lines = [
        request("text", prompt=[1, 2], max_tokens=5, **GREEDY),
        "",
        request("chat", "/v1/chat/completions", messages=hello, max_tokens=2),
        '{"custom_id": "cut", "url": ',
        request("text", prompt="again"),
        request("hot", prompt="a", temperature=-1),
        request("lost", "/v1/images"),
        request("stream", prompt="a", stream=True),
        request("long", prompt="a" * 2000),
        request("vector", "/v1/embeddings", input="a"),
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    with batch(tiny, tmp_path, "--max-body-bytes", 1000) as run:
        assert run.wait() == 65
        assert "in.jsonl, line 6: `temperature` is invalid" in run.log
        assert "3 of 9 requests succeeded" in run.log
    first = results_in(tmp_path)
    assert sorted(each["error"]["line"] for each in first if each["error"]) == [4, 5, 6, 7, 8, 9]
    good = [each for each in first if not each["error"]]
    bodies = {each["custom_id"]: each["response"]["body"] for each in good}
    assert Completion(**bodies["text"]).choices[0].token_ids == reference.greedy(tiny, [1, 2], 5)
    assert ChatCompletion(**bodies["chat"]).usage.completion_tokens <= 2
    assert len(CreateEmbeddingResponse(**bodies["vector"]).data[0].embedding) == 64

    lines[3:9] = [request("hot", prompt="a")]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    with batch(tiny, tmp_path) as run:
        assert run.wait() == 0
    *kept, new = results_in(tmp_path)
    assert (kept, new["custom_id"], new["error"]) == (good, "hot", None)
    with batch(tiny, tmp_path) as run:
        assert run.wait() == 0 and "Importing torch" not in run.log


SLOW_STEPS = """
    from aioinfer.runner.model_runner import ModelRunner
    before(ModelRunner, "forward")(lambda *_: time.sleep(0.02))
"""
"""Otherwise all lines are done within a second, which may be before the signal comes."""


def test_it_resumes_after_a_signal_and_after_a_kill(tiny, tmp_path):
    lines = [request(f"r{n}", prompt=[n % 7], max_tokens=40, **GREEDY) for n in range(60)]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    (out := tmp_path / "out.jsonl").touch()
    for stop, code in ("terminate", 75), ("kill", -9):
        enough = out.read_text().count("\n") + 2
        with batch(tiny, tmp_path, "--max-num-seqs", 2, env=inject(tmp_path, SLOW_STEPS)) as run:
            wait_for(lambda enough=enough: out.read_text().count("\n") >= enough)
            getattr(run.process, stop)()
            assert run.wait() == code and "Traceback" not in run.log
    earlier = out.read_text().splitlines()
    assert len(earlier) < 60
    out.write_text("\n".join(earlier)[:-50])
    with batch(tiny, tmp_path) as run:
        assert run.wait() == 0
    assert out.read_text().splitlines()[: len(earlier) - 1] == earlier[:-1]
    expected = [reference.greedy(tiny, [n], 40) for n in range(7)]
    assert sorted(
        (int(each["custom_id"][1:]), each["response"]["body"]["choices"][0]["token_ids"])
        for each in results_in(tmp_path)
    ) == [(n, expected[n % 7]) for n in range(60)]


@pytest.fixture
def answer_with(tmp_path, monkeypatch):
    """Runs ten lines, too long to be read ahead, and returns the exit code."""
    lines = [request(n, number=n, padding="a" * 20_000) for n in range(10)]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    monkeypatch.setattr("aioinfer.cli.process.tune_for_serving", lambda: None)

    def run(answer):
        async def post(_, url, body):
            reply = answer(body["number"])
            return await reply if inspect.isawaitable(reply) else reply

        engine = SimpleNamespace(limits=SimpleNamespace(max_num_seqs=1))
        model = SimpleNamespace(engine=engine, config=Config())
        monkeypatch.setattr("aioinfer.cli.batch.guest_app", lambda _: nullcontext((None, model)))
        monkeypatch.setattr("aioinfer.http.local.LocalRoutes.post", post)
        return _Batch(Config(max_num_seqs=1), f"{tmp_path}/in.jsonl", f"{tmp_path}/out.jsonl").run()

    return run


async def test_an_unforeseen_error_spoils_only_its_line(answer_with, tmp_path):
    assert await answer_with(lambda n: 1 / (n - 3)) == 65
    (failed,) = (each for each in results_in(tmp_path) if each["error"])
    assert (failed["error"]["line"], failed["response"]["status_code"]) == (4, 500)
    assert len(results_in(tmp_path)) == 10


async def test_a_fault_ends_the_run_and_blames_no_line(answer_with, tmp_path):
    def answer(n):
        if n >= 3:
            raise FaultError("Rank 1 died.")

    with pytest.raises(FaultError):
        await answer_with(answer)
    assert [each["error"] for each in results_in(tmp_path)] == [None] * 3


async def test_an_input_that_is_cut_short_meanwhile_is_no_success(answer_with, tmp_path):
    with pytest.raises(UnavailableError, match="changed meanwhile"):
        await answer_with(lambda _: (tmp_path / "in.jsonl").write_text(""))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = '{"custom_id": "é\u2028", "url": "/a", "body": {}}\n\n' + request("b") + "\n"
    (path := tmp_path / "in.jsonl").write_text(text)
    expected = list(read_lines(path, Config()))
    assert [(line.number, line.problem) for line in expected] == [(1, ""), (3, "")]
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert list(read_lines(path, Config())) == expected


def test_wrong_bytes_and_deep_nesting_spoil_only_their_line(tmp_path):
    deep = request("deep", a=None).replace("null", "[" * 100_000 + "]" * 100_000)
    lines = [request("?").encode().replace(b"?", b"\xe9"), deep.encode(), request("b").encode()]
    (path := tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
    problems = [line.problem for line in read_lines(path, Config())]
    assert problems[0] == "It is not UTF-8." and problems[1] and not problems[2]


def test_an_output_that_is_not_this_batchs_is_left_alone(tmp_path):
    path = tmp_path / "out.jsonl"
    another = {"id": "batch_req_1", "custom_id": "a", "response": None, "error": None}
    for content, words in (request("a"), "not a batch's"), (json.dumps(another) + "\n", "another"):
        path.write_text(content)
        with pytest.raises(ConfigError, match=f"line 1 .*{words}"), Results(path, set()):
            pass
        assert path.read_text() == content
    path.unlink()
    with Results(path, set()), pytest.raises(UnavailableError), Results(path, set()):
        pass
