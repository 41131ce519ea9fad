"""A trainer's checkpoint need not have the layout, or the drafter, that the model started with."""

import shutil

import pytest
from transformers import AutoModelForCausalLM

from aioinfer.checkpoint.identity import WeightFiles, identify_weights
from aioinfer.checkpoint.update import Update
from aioinfer.errors import ConfigError
from aioinfer.loader.update import check_update, load_update
from aioinfer.machine.device import Device
from aioinfer.specs.parallel import ParallelState
from tests.families import FAMILIES
from tests.models.hybrid.making import HYBRIDS, make_hybrid
from tests.speculation.making import make_mtp
from tests.tiny import make_checkpoint
from tests.weights.checkpoints import FLAGS, Idle, contents, erase, index_of, read, retrained, write

pytestmark = pytest.mark.offline

FLAGS = FLAGS | {"kv_cache_memory_bytes": 1 << 22}


def update(model, started_from, **fields):
    files = WeightFiles(started_from, identify_weights(started_from))
    stamp = check_update(model, Update(**fields), files, Device(), lambda: None).stamp
    load_update(model, Update(**fields, stamps=frozenset([stamp])), files, Device(), lambda: None)


def stacked_copy(folder):
    """The tensors under the names, and in the layout, that transformers has them in memory."""
    stacked = shutil.copytree(folder, folder.with_name(f"{folder.name}-stacked"))
    tensors = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    write(stacked, {name: tensor.clone() for name, tensor in tensors.items()})
    assert any(name.endswith("experts.down_proj") for name in tensors)
    assert not any(name.endswith("experts.down_proj") for name in read(folder))
    return stacked


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe", "deepseek-v3", "qwen3.8-moe"])
def test_experts_come_stacked_or_apart(name, tmp_path):
    apart = tmp_path / "model"
    if name in HYBRIDS:
        make_hybrid(apart, name)
    else:
        make_checkpoint(apart, FAMILIES[name][0], **FAMILIES[name][1])
    stacked = stacked_copy(apart)
    parallel = ParallelState(1, tp_size=2)
    for first, second in (apart, stacked), (stacked, apart):
        model = Idle(first, parallel, **FLAGS).runner.model
        expected = contents(model)
        for source in {"folder": str(second)}, {"tensors": read(second)}:
            erase(model)
            update(model, index_of(first), **source)
            assert contents(model) == expected

        incomplete = read(second)
        del incomplete[
            last := max(key for key in incomplete if ".experts." in key and "up" not in key)
        ]
        with pytest.raises(ConfigError, match=f"lack .*{last.rpartition('.experts')[2]}"):
            update(model, index_of(first), tensors=incomplete)


def test_an_mtp_module_is_updated_if_it_comes_and_kept_if_not(tmp_path):
    make_mtp(folder := tmp_path / "model", "qwen3.5")
    flags = FLAGS | {"speculative_config": {"method": "mtp"}}
    index = index_of(folder, **flags)
    other = retrained(folder)
    model = Idle(folder, **flags).runner.model
    update(model, index, folder=str(other))
    assert contents(model) == contents(Idle(other, **flags).runner.model)

    trained = {key: each for key, each in read(other).items() if not key.startswith("mtp.")}
    write(other, read(folder) | trained)
    expected = contents(Idle(other, **flags).runner.model)
    write(other, trained)
    for source in {"folder": str(other)}, {"tensors": trained}:
        erase(model)
        update(model, index, **source)
        assert contents(model) == expected


def test_files_that_changed_after_their_check_are_not_loaded(tmp_path):
    make_checkpoint(folder := tmp_path / "model")
    model = Idle(folder, **FLAGS).runner.model
    before, other = contents(model), retrained(folder)
    files = WeightFiles(None, {})
    stamp = check_update(model, Update(str(other)), files, Device(), lambda: None).stamp
    write(other, {key: each + 1 for key, each in read(other).items()})
    with pytest.raises(ConfigError, match="changed since they were checked"):
        checked = Update(str(other), stamps=frozenset([stamp]))
        load_update(model, checked, files, Device(), lambda: None)
    assert contents(model) == before
