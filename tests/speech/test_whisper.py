"""A tiny Whisper on one rank under the real scheduler, against transformers."""

import math
from unittest.mock import patch

import pytest
import torch

from aioinfer.config.speculation import SpeculativeConfig
from aioinfer.errors import ConfigError
from aioinfer.loader.model_config import read_spec
from aioinfer.runner.clip_inputs import ClipInputs
from tests.kernels.compiling import assert_fits
from tests.kernels.dry_run import recording, start
from tests.kernels.replaying import ReplayDevice
from tests.kernels.test_dry_run import assert_warm_up_covers_serving
from tests.speech.making import (
    ENGLISH,
    FIRST_TIMESTAMP,
    FRENCH,
    GERMAN,
    NO_SPEECH,
    NO_TIMESTAMPS,
    PREVIOUS,
    START,
    TRANSCRIBE,
    TRANSLATE,
    ClipRig,
    babble,
    make_whisper,
    options,
    shortfall,
    whisper_logits,
)
from tests.weights.checkpoints import assert_reloads

pytestmark = pytest.mark.offline

CLIPS = [babble(seconds, seed) for seed, seconds in enumerate([2, 0.3, 1.7, 1, 2, 1.23])]
CONTEXT = [*b" a context that fills more than two blocks"]
MIXED = [
    options(30),
    options(30, has_timestamps=True),
    options(30, context=CONTEXT, languages=("fr",), translates=True),
]
SMALL = {"kv_cache_memory_bytes": 1 << 21, "max_num_seqs": 8}


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return make_whisper(tmp_path_factory.mktemp("whisper"))


def assert_greedy(model, clips, sequences, tolerance=1e-3):
    for clip, sequence in zip(clips, sequences, strict=True):
        text_start = sequence.prompt_length + len(sequence.sampling.whisper.header)
        assert len(sequence.tokens) > text_start
        assert shortfall(model, clip, [*sequence.tokens], text_start) < tolerance


def assert_logprobs(model, clips, sequences, tolerance=1e-3):
    for clip, sequence in zip(clips, sequences, strict=True):
        expected = whisper_logits(model, clip, [*sequence.tokens[:-1]]).log_softmax(-1)
        for position in range(sequence.prompt_length, len(sequence.tokens)):
            right = float(expected[position - 1, sequence.tokens[position]])
            assert sequence.logprobs[position].logprob == pytest.approx(right, abs=tolerance)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"kernels": "torch", "block_size": 64},
        {"max_num_batched_tokens": 8, "block_size": 4},
        {"speculative_config": SpeculativeConfig(method="ngram", prompt_lookup_min=1)},
    ],
    ids=["tapes", "torch", "chunked", "drafts"],
)
def test_a_mixed_batch_equals_transformers(whisper, flags):
    rig = ClipRig(whisper.folder, **SMALL | flags)
    rig.runner.cache.fill_(torch.nan)
    sequences = rig.transcribe(CLIPS, *MIXED)
    assert_greedy(whisper, CLIPS, sequences)
    assert_logprobs(whisper, CLIPS, sequences)
    assert max(step.decodes for step in rig.steps) > 1
    assert len({tuple(each.tokens) for each in sequences}) == len(CLIPS)


def test_the_header_has_the_likeliest_language_and_the_chance_of_no_speech(whisper):
    rig = ClipRig(whisper.folder, **SMALL)
    for clip in CLIPS[:3]:
        logits = whisper_logits(whisper, clip, [START])[0]
        asked = options(1), options(1, languages=("de", "fr"), has_timestamps=True), MIXED[2]
        free, narrowed, told = rig.transcribe([clip] * 3, *asked)
        assert logits[free.tokens[1]] > logits[ENGLISH : FRENCH + 1].max() - 1e-3
        assert logits[narrowed.tokens[1]] > logits[GERMAN : FRENCH + 1].max() - 1e-3
        assert ENGLISH <= free.tokens[1] <= FRENCH and GERMAN <= narrowed.tokens[1] <= FRENCH
        assert [*free.tokens[2:4]] == [TRANSCRIBE, NO_TIMESTAMPS]
        assert narrowed.tokens[2] == TRANSCRIBE and narrowed.tokens[3] >= FIRST_TIMESTAMP
        header = [PREVIOUS, *CONTEXT, START, FRENCH, TRANSLATE, NO_TIMESTAMPS]
        assert [*told.tokens[: len(header)]] == header
        no_speech = math.log(logits.softmax(0)[NO_SPEECH])
        assert free.logprobs[1].top_logprobs == pytest.approx([no_speech], abs=1e-3)


def test_the_rules_for_timestamps_are_transformers(whisper):
    clips = [babble(2, seed) for seed in range(16)]
    sequences = ClipRig(whisper.folder, **SMALL).transcribe(clips, MIXED[1])
    assert_greedy(whisper, clips, sequences)
    kinds = ["".join("xt"[token >= FIRST_TIMESTAMP] for token in x.tokens[3:]) for x in sequences]
    assert any("xttx" in each for each in kinds) and any("xxx" in each for each in kinds)


def test_an_english_only_model_has_no_language_or_task(tmp_path):
    model = make_whisper(tmp_path, is_multilingual=False, tie_word_embeddings=False)
    rig = ClipRig(tmp_path, **SMALL)
    plain, timed = sequences = rig.transcribe(CLIPS[:2], *MIXED)
    assert plain.tokens[1] == NO_TIMESTAMPS and timed.tokens[1] >= FIRST_TIMESTAMP
    assert_greedy(model, CLIPS[:2], sequences)
    assert not rig.recognizer.can_translate and [*rig.recognizer.languages] == ["en"]


def test_a_preempted_sequence_gets_its_cross_attention_back(whisper):
    block_bytes = 2 * 2 * 48 * 4 * 16
    rig = ClipRig(whisper.folder, kv_cache_memory_bytes=25 * block_bytes, max_num_seqs=8)
    sequences = rig.transcribe(CLIPS, options(60, has_timestamps=True), options(60))
    assert rig.stats.preemptions
    assert_greedy(whisper, CLIPS, sequences)
    assert sum(len(step.media.pixels) for step in rig.steps if step.media) == len(CLIPS)


def test_clips_with_one_prompt_share_no_block_and_a_repeated_clip_is_encoded_once(whisper):
    rig = ClipRig(whisper.folder, **SMALL)
    clips = [CLIPS[0], CLIPS[4], CLIPS[0]]
    first, other, again = sequences = [rig.transcribe([clip], MIXED[2])[0] for clip in clips]
    assert_logprobs(whisper, clips, sequences)
    assert len(first.block_hashes) > 2 and not {*first.block_hashes} & {*other.block_hashes}
    assert again.block_hashes == first.block_hashes
    assert sum(len(step.media.pixels) for step in rig.steps if step.media) == 2


def test_a_slow_encoder_lets_others_decode_between_its_layers(whisper):
    with patch("aioinfer.loader.memory._encoder_step_flops", return_value=1 << 20):
        rig = ClipRig(whisper.folder, **SMALL)
    assert_greedy(whisper, CLIPS[:3], rig.transcribe(CLIPS[:3], options(30)))
    paused = [x for x in rig.steps if x.media and any(each.flops for each in x.media.slices)]
    assert any(step.decodes for step in paused)


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [({"dtype": "bfloat16"}, 0.2), ({"kv_cache_dtype": "fp8"}, 1), ({"quantization": "fp8"}, 2)],
)
def test_narrow_types_stay_close(whisper, flags, tolerance):
    """The logprobs for another clip are off by more than 3."""
    sequences = ClipRig(whisper.folder, **SMALL | flags).transcribe(CLIPS[:2], options(8))
    assert_logprobs(whisper, CLIPS[:2], sequences, tolerance)


@pytest.mark.slow
def test_graphs_and_triton(whisper):
    device = ReplayDevice()
    flags = {"kernels": "triton", "max_num_seqs": 3, "max_num_batched_tokens": 4}
    with patch.object(ClipInputs, "dummy_run"):  # the interpreter compiles nothing
        rig = ClipRig(whisper.folder, device, **SMALL | flags)
    sequences = rig.transcribe(CLIPS[:2], options(2), options(4, has_timestamps=True))
    assert device.replays >= len(rig.steps)
    assert_greedy(whisper, CLIPS[:2], sequences)
    assert_logprobs(whisper, CLIPS[:2], sequences)


@pytest.mark.slow
def test_at_large_v3s_widths_every_kernel_is_compiled_at_start_and_fits():
    stack = {"layers": 2, "attention_heads": 20, "ffn_dim": 5120}
    sizes = {f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in stack.items()}
    sizes |= {"vocab_size": 51866, "d_model": 1280, "num_mel_bins": 128, "dtype": "float16"}
    spec = read_spec(sizes | {"model_type": "whisper"}, "large-v3")
    flags = {"max_num_batched_tokens": 64, "max_num_seqs": 20}
    assert assert_warm_up_covers_serving(spec, **flags)
    with recording() as recorder:
        runner = start(spec, **flags)
        warm = {launch.variant: launch for launch in recorder.launches}
        recorder.strict = True  # the encoder may not wait for the device
        runner._clips._begin(torch.zeros(12345, device="meta")).finish()
    assert {launch.variant for launch in recorder.launches} == warm.keys()
    for launch in warm.values():
        assert_fits(launch)


def test_the_start_names_a_missing_pyav(whisper):
    with (
        patch("aioinfer.loader.media_settings.find_spec", return_value=None),
        pytest.raises(ConfigError, match=r"aioinfer\[media\]"),
    ):
        ClipRig(whisper.folder)


def test_weights_load_in_place(tmp_path):
    make_whisper(tmp_path / "model")

    def logprobs(rig):
        rig.scheduler.restart()  # forgets the clip that other weights encoded
        [sequence] = rig.transcribe(CLIPS[:1], options(4))
        return torch.tensor([each.logprob for each in sequence.logprobs.values()])

    assert_reloads(tmp_path / "model", logprobs, start=ClipRig)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [({"enable_lora": True}, "no LoRA"), ({"runner": "pooling"}, "only transcribes")],
)
def test_flags_that_whisper_cannot_follow_are_refused(whisper, flags, reason):
    with pytest.raises(ConfigError, match=reason):
        ClipRig(whisper.folder, **flags)
