"""The families whose layers are not Llama's, as real servers run them, against transformers."""

import pytest

from tests import reference
from tests.families import FAMILIES
from tests.models.test_parity import random_prompts
from tests.servers import Server
from tests.tiny import make_checkpoint

pytestmark = pytest.mark.slow

NAMES = [
    *("gpt-oss", "ministral3", "minimax", "gemma4-moe", "gemma4-small", "laguna"),
    *("deepseek-v3", "deepseek-v3.2", "glm4.5", "glm5"),
]
FLAGS = ["--dtype", "float32", "--max-num-batched-tokens", 24, "--max-num-seqs", 2]


def check_served(folder, model, *flags, **options):
    """A chunked prompt beside a short one, and then again from the prefix cache."""
    prompts = random_prompts(41, 3)
    with Server(folder, *FLAGS, *flags, **options) as server:
        for cached in 0, 32:
            reply = server.ready().complete(prompts, max_tokens=3, ignore_eos=True, logprobs=0)
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
            for prompt, choice in zip(prompts, reply["choices"], strict=True):
                best = reference.logprobs(model, prompt + choice["token_ids"][:-1])[-3:].max(1)
                assert choice["token_ids"] == best.indices.tolist()
                found = choice["logprobs"]["token_logprobs"]
                assert found == pytest.approx(best.values.tolist(), abs=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_two_stages_equal_transformers(name, tmp_path):
    """At -pp 2, the layers of `gemma4-small` and `glm5` use what the stage before has made."""
    family, settings = FAMILIES[name]
    check_served(tmp_path, make_checkpoint(tmp_path, family, **settings), "-pp", 2)


@pytest.mark.parametrize("name", NAMES)
def test_tritons_kernels_equal_transformers(name, tmp_path):
    family, settings = FAMILIES[name]
    model = make_checkpoint(tmp_path, family, **settings)
    check_served(tmp_path, model, "--kernels", "triton", emulate=90)
