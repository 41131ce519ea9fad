"""Files change under a server that then restarts ranks. It never serves two models as one."""

import shutil

import pytest

from tests import reference
from tests.models.lora.making import make_adapter
from tests.runner.test_identity import flip_a_byte
from tests.runner.test_non_finite import POISON, make_overflowing_adapter, spoil
from tests.servers import Server
from tests.tiny import make_checkpoint

pytestmark = pytest.mark.slow

FLAGS = "--dtype", "float32", "--max-restarts", 3


@pytest.mark.parametrize(("ranks", "changed"), [("-tp", "drafter"), ("-dp", "model")])
def test_other_weights_end_the_server_at_a_restart(tiny, tmp_path, ranks, changed):
    model, drafter = (shutil.copytree(tiny.folder, tmp_path / x) for x in ("model", "drafter"))
    speculation = "-sc", f'{{"model": "{drafter}"}}'
    with Server(model, *FLAGS, *speculation, ranks, 2) as server:
        worker = server.ready().worker(1)
        flip_a_byte(file := tmp_path / changed / "model.safetensors")
        assert server.tokens([1, 2], max_tokens=3) == [reference.greedy(tiny, [1, 2], 3)]
        worker.kill()
        assert server.wait(360) == 70
        assert f"{file} has changed since the server started" in server.log
        assert "Recovered" not in server.log and "restarts within" not in server.log


def test_replicas_agree_on_adapters_and_report_nan(tmp_path):
    model = make_checkpoint(tmp_path)
    spoil(tmp_path)
    kept = make_adapter(model, tmp_path / "kept")
    make_adapter(model, tmp_path / "changed", seed=1)
    make_overflowing_adapter(model, tmp_path / "overflowing")
    adapters = [f"{name}={tmp_path / name}" for name in ("kept", "changed", "overflowing")]
    with Server(tmp_path, *FLAGS, "-dp", 2, "--lora-modules", *adapters) as server:
        worker = server.ready().worker(1)
        make_adapter(model, tmp_path / "changed", seed=2)
        (tmp_path / "kept/adapter_model.safetensors").touch()
        worker.kill()
        server.await_log("Recovered in", within=360)

        for replica in "01":

            def call(path, replica=replica, **body):
                return server.call(path, body, headers={"X-data-parallel-rank": replica})

            greedy = {"prompt": [1, 2], "max_tokens": 4, "temperature": 0, "return_token_ids": True}
            assert call("/v1/completions", model="changed", **greedy)[0] == 404
            for status, reply in (
                call("/v1/completions", prompt=[1, POISON], allowed_token_ids=[5]),
                call("/v1/embeddings", input=[1, POISON]),
                call("/v1/completions", model="overflowing", **greedy),
            ):
                assert (status, reply["error"]["code"]) == (500, "non_finite_values")
            assert server.metric("aioinfer:non_finite_sequences_total", engine=replica) == 3
            _, reply = call("/v1/completions", model="kept", **greedy)
            assert reply["choices"][0]["token_ids"] == reference.greedy(kept, [1, 2], 4)
        *_, last = server.stream(prompt=[POISON])
        assert "not finite" in last["error"]["message"]
        assert server.log.count("ERROR The model computed values that are not finite") >= 3
        server.await_idle()
