"""Real servers whose memory holds only one of their models at a time."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.lifecycle.faults import StepGate
from tests.multi_model.conftest import put, report, serve
from tests.servers import wait_for

CACHE = 32 << 20


def room_for_one():
    share = 1.7 * CACHE / psutil.virtual_memory().total
    return {"gpu-memory-utilization": f"{share:.12f}", "kv-cache-memory-bytes": CACHE}


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return StepGate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def server(known, gate, tmp_path_factory):
    models = {
        "a": known[0].folder,
        "b": known[1].folder,
        "hasty": (known[2].folder, {"on-demand-timeout": 0.2}),
    }
    flags = {"on-demand": True, "on-demand-timeout": 3600, "step-timeout": 3600, **room_for_one()}
    with serve(tmp_path_factory.mktemp("config"), models, gate.env, **flags) as server:
        yield server.ready()


def test_the_idle_model_makes_way_and_keeps_its_weights(server, known):
    for index in (0, 1, 0, 1):
        known[index].check(server, "ab"[index])
        assert report(server, "ba"[index])["status"] in ("sleeping", "unloaded")
    assert [report(server, name)["loads"] for name in "ab"] == [1, 1]


def test_held_requests_are_served_by_one_wake(server, known, gate):
    known[0].check(server, "a")
    wakes = report(server, "b")["wakes"] + report(server, "b")["loads"]
    with ThreadPoolExecutor(7) as pool:
        with gate.closed():
            asked = [pool.submit(known[0].check, server, "a")]
            wait_for(lambda: server.metric("vllm:num_requests_running", model_name="a"))
            asked += [pool.submit(known[1].check, server, "b") for _ in range(6)]
            wait_for(lambda: report(server, "b")["held_requests"] == 6)
            status, body = server.call("/v1/completions", {"model": "hasty", "prompt": "x"})
            assert status == 503 and "--on-demand-timeout" in body["error"]["message"]
        for each in asked:
            each.result()
    assert report(server, "b")["wakes"] + report(server, "b")["loads"] == wakes + 1


def test_a_model_with_no_room_beside_it_is_replaced_with_no_request_lost(
    known, truncated, tmp_path
):
    flags = {"allow-runtime-models": True, **room_for_one()}
    with serve(tmp_path, {"a": known[0].folder}, **flags) as server:
        server.ready()
        status, body = put(server, "b", {"model": str(known[1].folder)})
        assert status == 400 and "does not fit beside 'a'" in body["error"]["message"]
        for folder, outcome, then in [(truncated, 400, known[0]), (known[1].folder, 200, known[1])]:
            with ThreadPoolExecutor(1) as pool:
                change = pool.submit(put, server, "a", {"model": str(folder)})
                while not change.done():
                    server.complete("x", max_tokens=2)
            assert change.result()[0] == outcome
            then.check(server, "a")
        assert report(server, "a")["sleeps"] == 2
