"""Several tiny models in one real process, held against transformers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import openai
import psutil
import pytest

from tests.lifecycle.faults import _Gate
from tests.models.lora.making import make_adapter
from tests.multi_model.conftest import LENGTH, delete, put, report, serve
from tests.reference import greedy
from tests.servers import Server, wait_for


class LoadGate(_Gate):
    """Keeps a load making progress without ever ending."""

    def __init__(self, folder):
        code = f"""
            from aioinfer.runner.startup import Startup
            @before(Startup, "_load_model")
            def _(startup, *_):
                if os.path.exists(file := {str(folder / "gate")!r}):
                    say("held in its load")
                while os.path.exists(file):
                    startup.progress.tick()
                    time.sleep(0.01)
        """
        super().__init__(folder, code)


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return LoadGate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def server(known, truncated, gate, tmp_path_factory):
    models = {
        "a": known[0].folder,
        "b": (known[1].folder, {"allow-runtime-lora": True}),
        "embedder": (known[2].folder, {"convert": "embed"}),
        "lazy": (known[2].folder, {"on-demand": True, "sleep-idle-seconds": 0.05}),
        "untouched": (known[2].folder, {"on-demand": True}),
        "broken": (truncated, {"on-demand": True}),
        "missing": ("/no/such/folder", {"on-demand": True}),
    }
    folder = tmp_path_factory.mktemp("config")
    with serve(folder, models, gate.env, **{"allow-runtime-models": True}) as server:
        yield server.ready()


def names(server):
    return [card["id"] for card in server.call("/v1/models")[1]["data"]]


def test_each_model_answers_for_itself_from_one_process(server, known):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: known[n % 2].check(server, "ab"[n % 2]), range(16)))
    assert server.descendants() == []
    assert server.metric("vllm:generation_tokens_total", model_name="b") >= 8 * LENGTH
    assert "[b] Loaded in" in server.log


def test_a_flooded_model_does_not_starve_its_neighbour(server, known):
    flood = {"model": "a", "prompt": "x", "n": 64, "max_tokens": 4000, "ignore_eos": True}
    with server.open("/v1/completions", flood | {"stream": True}) as response:
        response.readline()
        known[1].check(server, "b")
        assert server.metric("vllm:num_requests_running", model_name="a")


def test_a_model_answers_while_another_is_loading_on_its_device(server, known, gate):
    with ThreadPoolExecutor(1) as pool:
        with gate.closed():
            adding = pool.submit(put, server, "slow", {"model": str(known[1].folder)})
            server.await_log("held in its load")
            known[0].check(server, "a")
            assert not adding.done()
        assert adding.result()[0] == 200
    assert delete(server, "slow")[0] == 200


def test_a_request_without_a_model_goes_to_the_one_made_for_its_task(server):
    assert server.complete("x", max_tokens=1)["model"] == "a"
    assert server.call("/v1/embeddings", {"input": "x"})[1]["model"] == "embedder"
    assert server.call("/invocations", {"model": "b", "prompt": "x"})[1]["model"] == "b"
    assert server.call("/tokenizer_info?model=nobody")[0] == 404


def test_only_listed_models_are_reached(server, known):
    status, body = server.call("/v1/completions", {"model": str(known[0].folder), "prompt": "x"})
    assert (status, body["error"]["code"]) == (404, "model_not_found")
    assert "'a' or 'b'" in body["error"]["message"]
    status, body = server.call("/v1/completions", {"model": "embedder", "prompt": "x"})
    assert status == 400 and "cannot serve /v1/completions" in body["error"]["message"]


def test_looking_at_a_model_does_not_load_it(server):
    assert server.call("/v1/models/untouched")[1]["max_model_len"] == 4096
    assert server.call("/classify", {"model": "untouched", "input": "x"})[0] == 400
    for path in ("/docs", "/openapi.json", "/console.json", "/"):
        with server.open(path) as response:
            assert response.status == 200
    assert server.metric("aioinfer:model_status", model_name="untouched", status="unloaded") == 1
    assert report(server, "untouched")["loads"] == 0


def test_an_on_demand_model_loads_once_sleeps_and_wakes(server, known):
    for wakes in range(3):
        known[2].check(server, "lazy")
        wait_for(lambda: report(server, "lazy")["sleeps"] > wakes)  # noqa: B023
        counts = report(server, "lazy")
        assert (counts["status"], counts["loads"], counts["wakes"]) == ("sleeping", 1, wakes)


@pytest.mark.parametrize(
    ("name", "cause"), [("broken", "model.safetensors"), ("missing", "folder")]
)
def test_a_model_that_fails_to_load_harms_no_other(server, known, name, cause):
    status, body = server.call("/v1/completions", {"model": name, "prompt": "x"})
    assert status == 503 and cause in body["error"]["message"]
    status, health = server.call(f"/health?model={name}")
    assert (status, health["status"]) == (503, "failed")
    assert server.call("/health")[0] == 200
    known[0].check(server, "a")


def test_a_model_is_added_replaced_and_removed_with_no_request_lost(server, known):
    old, new = known[:2]
    assert put(server, "org/c", {"model": str(old.folder)})[1]["status"] == "ready"
    right = [[greedy(each.model, old.prompt, 1)] for each in (old, new)]
    is_done = threading.Event()

    def ask():
        while not is_done.is_set():
            assert server.tokens(old.prompt, model="org/c", max_tokens=1) in right

    body = {"prompt": old.prompt, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    stream = server.stream(model="org/c", max_tokens=1500, **body)
    chunks = [next(stream)]
    with ThreadPoolExecutor(2) as pool:
        askers = [pool.submit(ask) for _ in range(2)]
        try:
            status, card = put(server, "org/c", {"model": str(new.folder), "max_model_len": 256})
        finally:
            is_done.set()
        assert (status, card["root"], card["max_model_len"]) == (200, str(new.folder), 256)
        for asker in askers:
            asker.result()
    new.check(server, "org/c")
    assert server.client().models.delete("org/c").deleted
    tokens = [token for chunk in [*chunks, *stream] for token in chunk["choices"][0]["token_ids"]]
    assert len(tokens) == 1500 and tokens[:LENGTH] == old.reply
    assert "org/c" not in names(server) and delete(server, "org/c")[0] == 404
    with pytest.raises(openai.NotFoundError):
        server.client().models.retrieve("org/c")


def test_a_replacement_that_fails_leaves_the_old_model(server, known, truncated):
    before = names(server)
    for flags, cause in [
        ({"model": str(truncated)}, "model.safetensors"),
        ({"model": "/no/such/folder"}, "no folder"),
        ({"kv-cache-memory-bytes": "900T"}, "does not fit beside"),
        ({"served-model-name": ["a", "b"]}, "named 'b'"),
        ({"served-model-name": "z"}, "must include 'a'"),
        ({"trust-remote-code": True}, "only when the server starts"),
        ({"chat_template": "/etc/passwd"}, "only when the server starts"),
        ({"max-model-len": [1]}, "takes a single value"),
        ({"max-model-lenn": 1}, "Did you mean"),
    ]:
        status, body = put(server, "a", flags)
        assert status == 400 and cause in body["error"]["message"], body
    assert names(server) == before
    known[0].check(server, "a")


def test_adapters_belong_to_one_model_and_share_the_names(server, known, tmp_path):
    make_adapter(known[1].model, tmp_path)
    load = {"lora_name": "tuned", "lora_path": str(tmp_path)}
    assert server.call("/v1/load_lora_adapter", load | {"lora_name": "a"})[0] == 400
    assert server.call("/v1/load_lora_adapter", load | {"model": "a"})[0] == 403
    assert server.open("/v1/load_lora_adapter", load).status == 200
    assert server.call("/v1/models/tuned")[1]["parent"] == "b"
    assert server.complete("x", model="tuned", max_tokens=1)["model"] == "tuned"
    assert put(server, "tuned", {"model": str(known[0].folder)})[0] == 400
    assert server.open("/v1/unload_lora_adapter", {"lora_name": "tuned"}).status == 200
    assert "tuned" not in names(server)


def test_a_removed_model_gives_back_its_threads_and_descriptors(server, known):
    process = psutil.Process(server.pid)

    def files():
        return sum("aioinfer-" in line or "memfd" in line for line in map(str, _links(process)))

    def come_and_go(times):
        for _ in range(times):
            unloads = server.log.count("[passing] Unloaded")
            assert put(server, "passing", {"model": str(known[0].folder)})[0] == 200
            known[0].check(server, "passing")
            assert delete(server, "passing")[0] == 200
            wait_for(lambda: server.log.count("[passing] Unloaded") > unloads)  # noqa: B023

    come_and_go(1)
    before = files(), process.num_threads()
    come_and_go(3)
    wait_for(lambda: files() <= before[0] and process.num_threads() <= before[1] + 2)


def _links(process):
    for fd in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(OSError):
            yield fd.readlink()


def test_models_named_side_by_side_are_served_and_cannot_be_changed(known):
    with Server(known[0].folder, known[1].folder, "--dtype", "float32") as server:
        server.ready()
        for each in known[:2]:
            each.check(server, str(each.folder))
        status, body = put(server, "c", {"model": str(known[2].folder)})
        assert status == 404 and "--allow-runtime-models" in body["error"]["message"]
        server.process.terminate()
        assert server.wait() == 0


def test_a_resident_model_that_cannot_load_fails_the_start_by_name(known, truncated, tmp_path):
    with serve(tmp_path, {"good": known[0].folder, "bad": truncated}) as server:
        assert server.wait(120) == 78
        assert "ERROR bad: " in server.log and "Traceback" not in server.log
