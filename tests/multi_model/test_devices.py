"""Models of several ranks that overlap on real processes, and the deaths of those processes."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lifecycle.faults import inject
from tests.multi_model.conftest import LENGTH, put, report, serve
from tests.servers import wait_for

pytestmark = pytest.mark.slow

MODELS = {"tp": 0, "pp": 1, "dp": 2, "near": 1, "far": 2, "fragile": 0}


@pytest.fixture(scope="module")
def server(known, tmp_path_factory):
    layouts = {
        "tp": {"tensor-parallel-size": 2},
        "pp": {"pipeline-parallel-size": 2, "devices": [1, 0]},
        "dp": {"data-parallel-size": 2},
        "near": {},
        "far": {"devices": 1},
        "fragile": {"devices": 1, "max-restarts": 0},
    }
    models = {name: (known[MODELS[name]].folder, own) for name, own in layouts.items()}
    flags = {"max-restarts": 5, "allow-runtime-models": True, "step-timeout": 600}
    with serve(tmp_path_factory.mktemp("config"), models, **flags) as server:
        yield server.ready()


def check_all(server, known, rounds=1):
    with ThreadPoolExecutor(12) as pool:
        names = [*MODELS] * rounds
        list(pool.map(lambda name: known[MODELS[name]].check(server, name), names))


def test_overlapping_layouts_share_two_processes_and_never_deadlock(server, known):
    with ThreadPoolExecutor(1) as pool:
        change = pool.submit(put, server, "tp", {"max-model-len": 2048})
        check_all(server, known, rounds=4)
    assert change.result()[0] == 200
    assert len(server.descendants()) == 1
    assert report(server, "pp")["devices"] == [1, 0]


def test_the_death_of_a_process_restarts_only_its_models(server, known):
    body = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "max_tokens": 300}
    worker = server.worker(1)
    worker.send_signal(signal.SIGSTOP)  # so that the requests are sure to be under way
    with ThreadPoolExecutor(3) as pool:
        asked = {
            name: pool.submit(server.tokens, known[MODELS[name]].prompt, model=name, **body)
            for name in ("tp", "pp", "far")
        }
        wait_for(lambda: server.call("/load")[1]["server_load"] == 3)
        worker.kill()
        for name, reply in asked.items():
            (tokens,) = reply.result()
            assert len(tokens) == 300 and tokens[:LENGTH] == known[MODELS[name]].reply
    wait_for(lambda: report(server, "fragile")["loads"] == 2)
    check_all(server, known)
    restarts = {name: report(server, name)["restarts"] for name in MODELS}
    assert restarts == {"tp": 1, "pp": 1, "dp": 1, "near": 0, "far": 1, "fragile": 0}
    assert report(server, "fragile")["failures"] == 1
    assert len(server.descendants()) == 1 and "[far] Recovered in" in server.log


def test_a_rank_that_raises_is_replaced_and_its_neighbour_is_not(known, tmp_path):
    fault = f"""
        from aioinfer.runner.model_runner import ModelRunner
        @before(ModelRunner, "forward")
        def _(runner, *_):
            if os.path.exists(flag := {str(tmp_path / "flag")!r}):
                os.unlink(flag)
                raise RuntimeError("planted")
    """
    models = {"a": known[0].folder, "b": known[1].folder}
    with serve(tmp_path, models, inject(tmp_path, fault), **{"max-restarts": 1}) as server:
        server.ready()
        (tmp_path / "flag").touch()
        known[0].check(server, "a")
        (tmp_path / "flag").touch()
        status, body = server.call("/v1/completions", {"model": "a", "prompt": "x"})
        assert status == 503 and "--max-restarts" in body["error"]["message"]
        known[1].check(server, "b")
        wait_for(lambda: report(server, "a")["loads"] == 2)
        known[0].check(server, "a")
        assert [report(server, name)["restarts"] for name in "ab"] == [1, 0]
