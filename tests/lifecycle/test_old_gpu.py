"""A GPU below compute capability 8.0, which a CPU poses as."""

import json

import pytest

from aioinfer.config.server import Config
from aioinfer.machine.capability import for_capability
from tests.cli.test_doctor import doctor
from tests.lifecycle.faults import inject
from tests.servers import Server

ONE_IS_OLD = """
    from aioinfer.machine.device import Device
    Device.capability = 75 if RANK == int(os.environ["OLD_RANK"]) else 90
    from aioinfer.runner.model_runner import ModelRunner
    before(ModelRunner, "__init__")(lambda _, model, *rest: say(f"{RANK} has {model.dtype}"))
"""


@pytest.mark.parametrize(
    ("asked", "capability", "overflows", "settled"),
    [
        ("auto", 70, False, "float16"),
        ("auto", 75, True, "float32"),
        ("auto", 80, False, "auto"),
        ("auto", None, False, "auto"),
        ("bfloat16", 75, False, "bfloat16"),
    ],
)
def test_only_auto_avoids_bfloat16(asked, capability, overflows, settled):
    assert for_capability(Config(dtype=asked), capability, overflows).dtype == settled


def test_one_old_card_is_named_and_settles_every_ranks_type(tiny, tmp_path):
    env = inject(tmp_path, ONE_IS_OLD) | {"OLD_RANK": "1"}
    with Server(tiny.folder, "-tp", 2, "--kernels", "torch", env=env) as server:
        assert len(server.ready().tokens([1, 2, 3], max_tokens=2)[0]) == 2
        assert server.log.count("compute capability 7.5") == 1
        assert "0 has torch.float16" in server.log and "1 has torch.float16" in server.log


def test_the_doctor_warns(tiny, tmp_path):
    done = doctor(tiny.folder, "--json", env=inject(tmp_path, ONE_IS_OLD) | {"OLD_RANK": "0"})
    finding = json.loads(done.stdout)["findings"]["devices"]
    assert (done.returncode, finding["status"]) == (0, "warning")
    assert "compute capability 7.5" in finding["detail"]
