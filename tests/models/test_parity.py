"""Scheduler and runner together, against transformers in float32."""

import json
import random
from array import array

import numpy as np
import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Gemma3Config,
    Gemma3ForConditionalGeneration,
)

from aioinfer.base.progress import Progress
from aioinfer.config.server import Config
from aioinfer.distributed.collectives import Collectives
from aioinfer.engine.kv_cache.manager import KVCacheManager
from aioinfer.engine.scheduler import Scheduler
from aioinfer.engine.sequence import Sequence
from aioinfer.engine.stats import Stats
from aioinfer.loader.find import find_checkpoint, find_weights
from aioinfer.loader.memory import wanted_limits
from aioinfer.machine.device import Device
from aioinfer.models.registry import manifest_of
from aioinfer.runner.cache_sizing import CacheSizing
from aioinfer.runner.startup import Startup
from aioinfer.specs.messages import SamplingParams
from aioinfer.specs.parallel import ParallelState
from tests import reference
from tests.conftest import downloaded
from tests.families import FAMILIES, GEMMA3, UNPADDED, rope
from tests.routing_ties import acceptable_logprobs
from tests.tiny import make_checkpoint


class Rig:
    """Runs prompts with overlapped steps, and keeps the log-probabilities behind each token."""

    def __init__(self, model, cache_tokens=None, rank=None, **flags):
        """`rank` is the place and the collectives of one of several processes that do the same."""
        config, progress = Config(model=str(model), **{"dtype": "float32", **flags}), Progress()
        checkpoint = find_checkpoint(config, progress)
        device = Device()
        parallel, collectives = rank or (
            ParallelState(),
            Collectives(ParallelState(), device, progress),
        )
        if cache_tokens:
            spec = checkpoint.spec
            caches, wanted = manifest_of(spec, parallel).caches, wanted_limits(config, spec, False)
            sizing = CacheSizing(config, spec, parallel, caches, device, wanted)
            size = sizing.bytes_for(cache_tokens)
            config = Config(model=str(model), dtype="float32", kv_cache_memory_bytes=size, **flags)
        startup = Startup(config, checkpoint.spec, parallel, device, collectives)
        self.runner = startup.run(find_weights(config, checkpoint, progress))
        if cache_tokens:
            self.runner.cache.fill_(torch.nan)
        limits, self._prompts = self.runner.limits, []
        self.stats = Stats()
        self.scheduler = Scheduler(limits, KVCacheManager(limits), self._store, self.stats)
        head = self.runner._sampler._head

        def spy(hidden):
            self._logits = head(hidden)
            return self._logits

        self.runner._sampler._head = spy

    def _store(self, tokens):
        self._prompts.append(np.array(tokens, np.int32))
        return len(self._prompts) - 1

    def run(self, prompts, count):
        seen = {
            Sequence(
                tokens=array("i", prompt),
                max_length=len(prompt) + count,
                order=(0, number),
                sampling=SamplingParams(temperature=0),
            ): []
            for number, prompt in enumerate(prompts)
        }
        for sequence in seen:
            self.scheduler.add(sequence)
        pending = None
        while (step := self.scheduler.schedule()) or pending:
            if step:
                self.runner.forward(step, lambda prompt, _: self._prompts[prompt])
            if pending:
                self.scheduler.confirm(pending.wait())
            pending = step and self.runner.sample(step)
            for line, sequence in enumerate(
                self.scheduler.in_flight[-1][: step.sampled] if step else []
            ):
                seen[sequence].append(self._logits[line].log_softmax(-1))
        return {sequence: torch.stack(lines) for sequence, lines in seen.items()}


def assert_equal(outputs, model, tolerance=2e-4):
    for sequence, logprobs in outputs.items():
        for candidate in acceptable_logprobs(model, list(sequence.tokens)):
            expected = candidate[sequence.prompt_length - 1 : -1]
            if torch.allclose(logprobs, expected, atol=tolerance, rtol=0):
                break
        torch.testing.assert_close(logprobs, expected, atol=tolerance, rtol=0)
        assert list(sequence.tokens[sequence.prompt_length :]) == expected.argmax(-1).tolist()


def check_every_way(folder, model, prompts, tolerance=2e-4):
    rig = Rig(folder)
    assert_equal(rig.run(prompts[-1:], 12), model, tolerance)  # alone
    outputs = rig.run(prompts, 12)  # batched, and the last one cached
    assert_equal(outputs, model, tolerance)
    assert list(outputs)[-1].cached_tokens == (len(prompts[-1]) - 1) // 16 * 16 > 0

    chunked = {"block_size": 4, "max_num_batched_tokens": 7}
    assert_equal(Rig(folder, **chunked).run(prompts[-2:], 4), model, tolerance)

    rig = Rig(folder, cache_tokens=max(map(len, prompts[:-1])) + 16, **chunked)
    assert_equal(rig.run(prompts[:-1], 12), model, tolerance)
    assert rig.stats.preemptions


def random_prompts(*lengths):
    rng = random.Random(0)
    return [rng.choices(range(256), k=length) for length in lengths]


@pytest.mark.parametrize("name", FAMILIES)
def test_tiny_families(name, tmp_path):
    family, settings = FAMILIES[name]
    model = make_checkpoint(tmp_path, family, **settings)
    check_every_way(tmp_path, model, random_prompts(1, 17, 16, 33, 40, 3, 29, 150))


@pytest.mark.parametrize("name", ["qwen2-moe", "gemma3", "gpt2"])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_packed_weights_stay_close(name, stored, tmp_path):
    family, settings = FAMILIES[name]
    model = make_checkpoint(tmp_path, family, **settings).to(stored)
    model.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    for sequence, logprobs in Rig(tmp_path, dtype="auto").run(random_prompts(20, 5), 4).items():
        expected = reference.logprobs(model, list(sequence.tokens))[sequence.prompt_length - 1 : -1]
        # With bfloat16 weights, the cache is bfloat16 too, and so may be a product's inputs.
        assert (logprobs - expected).abs().median() < (0.15 if stored == torch.bfloat16 else 0.001)


def test_longrope_follows_the_longest_context(tmp_path):
    factors = {"short_factor": [1 + n / 8 for n in range(8)], "long_factor": [*range(2, 10)]}
    settings = UNPADDED | rope("longrope", **factors)
    model = make_checkpoint(tmp_path, "phi3", original_max_position_embeddings=32, **settings)
    rig = Rig(tmp_path)
    assert rig.runner.limits.max_length == 32
    assert_equal(rig.run(random_prompts(20), 12), model)
    assert_equal(Rig(tmp_path, max_model_len=512).run(random_prompts(40), 4), model)


def test_gemma_out_of_a_multimodal_checkpoint(tmp_path):
    text = make_checkpoint(tmp_path, "gemma3_text", **GEMMA3)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "image_size": 32}
    config = Gemma3Config(text_config=text.config, vision_config=vision, mm_tokens_per_image=4)
    model = Gemma3ForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    for original in True, False:  # Google's names, and transformers' own
        model.save_pretrained(tmp_path, save_original_format=original)
        assert_equal(Rig(tmp_path).run(random_prompts(40, 7), 4), model)


def test_the_real_gpt2():
    folder = downloaded("openai-community/gpt2")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    texts = ["The capital of France is", "It was late in the autumn when the first ships came"]
    prompts = AutoTokenizer.from_pretrained(folder)(texts).input_ids
    assert_equal(Rig(folder, max_num_batched_tokens=7).run(prompts, 6), model, tolerance=1e-3)


def test_rope_theta_at_the_top_level(tmp_path):
    model = make_checkpoint(tmp_path, **rope("linear", factor=2.0))
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_equal(Rig(tmp_path).run(random_prompts(40), 4), model)


def test_the_real_model(real_model, real_tokenizer):
    texts = [
        "The capital of France is",
        "def fibonacci(n):\n",
        "Three things that everyone should know about the sea:",
        "It was late in the autumn when the first ships came back to the harbour, and nobody in "
        "the town could remember a year when they had come back so",
    ]
    model = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    prompts = real_tokenizer(texts).input_ids
    check_every_way(real_model, model, prompts, tolerance=1e-3)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_types_stay_close(dtype, kernels, tmp_path):
    model = make_checkpoint(tmp_path)
    rig = Rig(tmp_path, dtype=dtype, kernels=kernels)
    for sequence, logprobs in rig.run(random_prompts(20, 5), 4).items():
        expected = reference.logprobs(model, list(sequence.tokens))[sequence.prompt_length - 1 : -1]
        assert 0 < (logprobs - expected).abs().mean() < (0.02 if dtype == "float16" else 0.15)
