"""Every family and format at -tp 2. Both ranks run this file, each with its own scheduler."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from aioinfer.base.progress import Progress
from aioinfer.distributed.collectives import Collectives
from aioinfer.machine.device import Device
from aioinfer.specs.parallel import ParallelState
from tests.families import FAMILIES
from tests.models.test_parity import Rig, assert_equal, random_prompts
from tests.quantization.models import FORMATS, RICH_FORMATS, make_quantized
from tests.servers import ROOT
from tests.tiny import make_checkpoint

QUANTIZED = {
    f"{format}-{family}": (format, family)
    for format in FORMATS
    for family in (("phi3", "mixtral") if format in RICH_FORMATS else ("llama",))
}
NAMES = [*FAMILIES, *QUANTIZED]


@pytest.mark.slow
def test_every_family_and_format_equals_transformers(tmp_path):
    for name, (family, settings) in FAMILIES.items():
        make_checkpoint(tmp_path / name, family, **settings)
    for name, (format, family) in QUANTIZED.items():
        make_quantized(tmp_path / name, format, family)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, rank, tmp_path],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        assert [rank.communicate(timeout=300)[0].split() for rank in ranks] == [NAMES] * 2
    finally:
        for rank in ranks:
            rank.kill()


def be_rank(parallel, folder):
    collectives = Collectives(parallel, Device(), Progress())
    collectives.connect(collectives.file_store(str(folder / "store")))
    for name in NAMES:
        dense = folder / name / ("dense" if name in QUANTIZED else "")
        model = AutoModelForCausalLM.from_pretrained(dense, attn_implementation="eager")
        rig = Rig(folder / name, rank=(parallel, collectives), max_num_batched_tokens=24)
        assert_equal(rig.run(random_prompts(3, 40), 4), model)
        print(name, flush=True)


if __name__ == "__main__":
    be_rank(ParallelState(int(sys.argv[1]), tp_size=2), Path(sys.argv[2]))
