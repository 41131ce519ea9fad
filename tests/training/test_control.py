"""Pausing, sleeping and updating a model of one rank, in the test's own loop."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest
import pytest_asyncio
import torch

import aioinfer
from aioinfer.app.assembly import App
from aioinfer.config.server import Config
from aioinfer.config.speculation import SpeculativeConfig
from aioinfer.engine.request import Request, WeightVersionSpan
from aioinfer.errors import CheckpointChangedError, RequestError, UnavailableError
from aioinfer.runner.rank_model import RankModel
from aioinfer.specs.messages import SamplingParams
from tests.models.lora.making import make_adapter
from tests.training.making import PROMPT, assert_made_by, copy_of, make_versions
from tests.weights.checkpoints import read, through_one_buffer, write

pytestmark = pytest.mark.asyncio(loop_scope="module")

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return make_versions(tmp_path_factory.mktemp("versions"))


@asynccontextmanager
async def started(folder, **flags):
    app = App(Config(model=str(folder), dtype="float32", **flags), guest=True)
    try:
        yield await app.start()
    finally:
        await app.close()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared(versions):
    async with started(versions[0].folder) as model:
        yield model


@pytest_asyncio.fixture(loop_scope="module")
async def model(shared, versions):
    """Awake and with the old weights, whatever an earlier test has left."""
    await shared.control.wake_up(["weights"])
    await shared.control.update_weights(versions[0].folder, "old")
    await shared.control.wake_up()
    return shared


def request(max_tokens=4, **fields):
    fields.setdefault("sampling", SamplingParams(logprobs=0))
    return Request(prompts=[PROMPT], max_tokens=max_tokens, seed=1, ignore_eos=True, **fields)


def check(truth, delta, start=0, end=None):
    assert_made_by(truth, PROMPT, delta.tokens, [x.logprob for x in delta.logprobs], start, end)


async def serves(model, truth, **fields):
    """Return the number of cached tokens."""
    with model.engine.generate(request(**fields)) as generation:
        [delta] = await generation.whole()
        check(truth, delta)
        return generation.usage.cached_tokens


def staged_files():
    """The inodes of all staged tensors in this process. Earlier tests may have left some."""
    inodes = set()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if "memfd:weights" in str(link.readlink()):
                inodes.add(link.stat().st_ino)
    return inodes


async def under_way(generation):
    """Return once the generation has a token. Few steps can end before the caller goes on."""
    while not generation.summary.first_token_at:  # noqa: ASYNC110
        await asyncio.sleep(0)


@pytest.mark.parametrize("source", ["folder", "mapping", "stream"])
async def test_an_update_hits_no_old_block(model, versions, source):
    old, new = versions
    await serves(model, old)
    assert await serves(model, old) == 32
    weights = {
        "folder": new.folder,
        "mapping": dict(new.named_parameters()),
        "stream": through_one_buffer([*read(new.folder).items()]),
    }[source]
    assert await model.control.update_weights(weights, "new") == "new"
    assert await serves(model, new) == 0
    assert await serves(model, new) == 32


async def test_a_running_request_goes_on_with_the_new_weights_and_says_where(model, versions):
    old, new = versions
    with model.engine.generate(request(100, n=2)) as generation:
        await under_way(generation)
        await model.control.pause("keep", clear_cache=False)
        await model.control.update_weights(new.folder, "new")
        assert model.control.is_paused
        await model.control.resume()
        deltas = await generation.whole()
    switch = deltas[0].weight_versions[0].end
    assert deltas[0].weight_versions == [
        WeightVersionSpan("old", 0, switch),
        WeightVersionSpan("new", switch, 100),
    ]
    for delta in deltas:
        for span in delta.weight_versions:
            check({"old": old, "new": new}[span.version], delta, span.start, span.end)


def _truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])


def _change_rope(folder):
    settings = json.loads((folder / "config.json").read_text())
    settings["rope_parameters"]["rope_theta"] *= 2
    (folder / "config.json").write_text(json.dumps(settings))


BAD_FOLDERS = {
    "truncated": _truncate,
    "has no weights": lambda folder: (folder / "model.safetensors").unlink(),
    "has the shape": lambda folder: write(folder, read(folder) | {DOWN: torch.ones(64, 95)}),
    "lacks layers.1": lambda x: write(x, {k: v for k, v in read(x).items() if k != DOWN}),
    "another model than the one being served": _change_rope,
    "cannot be read": lambda folder: folder.rename(folder.with_name("gone")),
}


@pytest.mark.parametrize("cause", BAD_FOLDERS)
async def test_a_bad_folder_leaves_the_old_weights_and_their_cache(
    model, versions, cause, tmp_path
):
    old, new = versions
    await serves(model, old)
    BAD_FOLDERS[cause](folder := copy_of(new, tmp_path / "bad"))
    with pytest.raises(RequestError, match=f"not updated.*{cause}"):
        await model.control.update_weights(folder)
    assert await serves(model, old) == 32
    assert model.control.weight_version == "old"


async def test_bad_tensors_leave_the_old_weights(model, versions):
    old, new = versions
    tensors = read(new.folder)

    def breaking_off():
        yield from [*tensors.items()][:5]
        raise KeyError("the trainer's own")

    with pytest.raises(KeyError, match="trainer's own"):
        await model.control.update_weights(breaking_off())
    for cause, value in {"meta": torch.empty(64, 96, device="meta"), "list": [1.0]}.items():
        with pytest.raises(RequestError, match=cause):
            await model.control.update_weights(tensors | {DOWN: value})
    await serves(model, old)


@pytest.fixture
def failing_load(monkeypatch):
    """Makes the next load fail after it has overwritten the weights."""

    def arrange(folder):
        load = RankModel.load

        def load_once(self, update):
            monkeypatch.setattr(RankModel, "load", load)
            load(self, update)
            raise OSError(f"{folder} went away")

        monkeypatch.setattr(RankModel, "load", load_once)

    return arrange


async def test_a_load_that_fails_is_undone(model, versions, failing_load):
    old, new = versions
    failing_load(new.folder)
    with pytest.raises(RequestError, match=r"not updated.*went away"):
        await model.control.update_weights(new.folder)
    await serves(model, old)
    assert model.control.weight_version == "old"


async def test_a_load_that_cannot_be_undone_ends_the_model(versions, failing_load, tmp_path):
    old, new = versions
    async with started(copy_of(old, tmp_path / "old")) as model:
        (tmp_path / "old" / "model.safetensors").unlink()
        failing_load(new.folder)
        with pytest.raises(CheckpointChangedError, match="cannot be loaded again"):
            await model.control.update_weights(new.folder)
        await asyncio.sleep(0)
        with pytest.raises(CheckpointChangedError):
            model.engine.generate(request())


async def test_staged_tensors_are_dropped_with_their_version(model, versions):
    others = staged_files()
    for _ in range(3):
        await model.control.update_weights(versions[1].named_parameters())
        assert len(staged_files() - others) == 1
    await model.control.update_weights(versions[0].folder)
    assert staged_files() <= others


async def test_staged_tensors_are_dropped_with_a_model_that_is_still_referred_to(versions):
    others = staged_files()
    async with aioinfer.open(versions[0].folder, dtype="float32") as llm:
        await llm.update_weights(versions[1].named_parameters())
        assert staged_files() - others
    assert staged_files() <= others


async def test_a_pause_whose_caller_leaves_before_it_begins_refuses_nobody(model, versions):
    updating = asyncio.create_task(model.control.update_weights(versions[1].folder))
    pausing = asyncio.create_task(model.control.pause())
    await asyncio.sleep(0)
    pausing.cancel()
    await updating
    assert not model.control.is_paused
    await serves(model, versions[1])


async def test_abort_keeps_the_tokens_and_refuses_new_requests(model, versions):
    with model.engine.generate(request(8000)) as generation:
        await under_way(generation)
        await model.control.pause("abort")
        [delta] = await generation.whole()
    assert delta.finish_reason == "abort"
    check(versions[0], delta)
    with pytest.raises(UnavailableError, match="paused"):
        model.engine.generate(request())
    await model.control.resume()
    assert await serves(model, versions[0]) == 0


async def test_aborting_requests_that_have_no_token(model):
    await model.control.pause("keep")
    scored = request(sampling=SamplingParams(prompt_logprobs=0), id="b")
    with (
        model.engine.generate(request(id="a")) as first,
        model.engine.generate(scored) as second,
        model.engine.generate(request(id="c")) as third,
    ):
        assert model.engine.abort(["a", "b", "unknown"]) == 2
        [delta] = await first.whole()
        assert (delta.finish_reason, delta.tokens, delta.weight_versions) == ("abort", [], [])
        with pytest.raises(UnavailableError, match="aborted"):
            await second.whole()
        await model.control.resume()
        assert (await third.whole())[0].finish_reason == "length"


async def test_wait_lets_requests_finish(model):
    with model.engine.generate(request(30)) as generation:
        await model.control.pause("wait")
        [delta] = await generation.whole()
    assert (delta.finish_reason, len(delta.tokens)) == ("length", 30)


async def test_pauses_and_sleeps_make_no_suspect_and_change_no_token(model, versions):
    with model.engine.generate(request(200)) as generation:
        await under_way(generation)
        for level in 0, 1, 2, 1:
            await model.control.sleep(level, "keep")
            await model.control.wake_up()
        await model.control.pause("keep")
        [sequence] = model.engine._scheduler.waiting
        assert (sequence.faults, sequence.is_suspect) == (0, False)
        assert not model.engine._ranks._expects_progress()  # so the watchdog's clock stands still
        await model.control.resume()
        [delta] = await generation.whole()
    assert len(delta.tokens) == 200
    check(versions[0], delta)


async def test_level_2_wakes_in_parts_around_an_update(model, versions):
    control = model.control
    await control.sleep(2)
    with pytest.raises(RequestError, match="asleep"):
        await control.update_weights(versions[1].folder)
    with pytest.raises(RequestError, match="asleep"):
        await control.resume()
    assert not await control.wake_up(["weights"])
    await control.update_weights(versions[1].state_dict())
    assert control.is_sleeping
    assert await control.wake_up(["kv_cache"])
    await serves(model, versions[1])

    await control.sleep(2)  # and the trainer's tensors were only borrowed
    with pytest.raises(RequestError, match=r"discarded.*no copy"):
        await control.wake_up()
    await control.update_weights(versions[0].folder)
    assert await control.wake_up()
    await serves(model, versions[0])


async def test_adapters_outlast_a_sleep_and_can_be_loaded_during_one(versions, tmp_path):
    old = versions[0]
    adapted = make_adapter(old, tmp_path)
    async with started(old.folder, lora_modules=(f"a={tmp_path}",)) as model:
        await serves(model, adapted, adapter="a")
        await model.control.sleep(2)
        await model.adapter_changes.load("b", str(tmp_path), replace=False)
        await model.control.wake_up()
        await serves(model, old)
        await serves(model, adapted, adapter="a")
        await serves(model, adapted, adapter="b")


async def test_a_rerankers_head_is_updated_too(tmp_path):
    old, new = make_versions(tmp_path)
    overrides = {"classifier_from_token": ["n", "y"]}
    async with started(old.folder, hf_overrides=overrides) as model:
        await model.control.update_weights(new.state_dict())
        head = new.lm_head.weight.detach()
        expected = (head[ord("y")] - head[ord("n")]).numpy()
        assert model.vectors.answers.weight[0] == pytest.approx(expected)


async def test_real_weights_can_follow_random_ones(versions):
    async with started(versions[0].folder, load_format="dummy") as model:
        await model.control.sleep(2)
        await model.control.wake_up()
        assert await model.control.update_weights(versions[1].folder) == "1"
        await serves(model, versions[1])


async def test_a_draft_model_and_offloaded_blocks_follow_along(versions):
    old, new = versions
    flags = {"speculative_config": SpeculativeConfig(model=str(old.folder))}
    flags |= {"kv_offloading_size": 0.01, "kv_cache_memory_bytes": 1 << 20, "max_model_len": 256}
    async with started(old.folder, **flags) as model:
        await serves(model, old)
        await model.control.update_weights(new.state_dict())
        assert await serves(model, new) == 0
        await model.control.update_weights(old.folder)
        with model.engine.generate(request(200)) as generation:
            await under_way(generation)
            await model.control.sleep(2, "keep")
            await model.control.wake_up()
            check(old, (await generation.whole())[0])
