"""GLM-5.3-Flash against transformers in float32."""

import re

import pytest
import torch
import transformers

from aioinfer.errors import ConfigError
from aioinfer.loader.model_config import read_spec
from tests import reference
from tests.kernels.driving import GREEDY
from tests.kernels.replaying import ReplayDevice
from tests.models.hybrid.glm5_next import CONFIG, LANGUAGE, TinyGlm, needs_glm5_next
from tests.models.hybrid.test_serving import Checked
from tests.models.lora.making import make_adapter
from tests.models.test_deepseek import to_float8_blocks
from tests.models.test_parity import Rig, assert_equal, random_prompts
from tests.multimodal.making import picture
from tests.multimodal.test_families import TALL, WIDE, ask
from tests.servers import Server
from tests.speculation.driving import Driver, Recording, prompts_of
from tests.weights.checkpoints import assert_reloads, from_a_stream, from_files

pytestmark = needs_glm5_next

MTP = {"method": "mtp", "num_speculative_tokens": 3}
TEXT_ONLY = {"language_model_only": True}
CHUNKED = TEXT_ONLY | {"block_size": 4, "max_num_batched_tokens": 21}  # chunks end inside a pool


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return TinyGlm(tmp_path_factory.mktemp("glm"))


def test_transformers_reads_the_publishers_names_alike(glm):
    loaded = transformers.Glm5NextForConditionalGeneration.from_pretrained(glm.folder)
    torch.testing.assert_close(loaded.state_dict(), glm.model.state_dict(), atol=0, rtol=0)


def test_alone_batched_cached_chunked_and_preempted(glm):
    *prompts, long = random_prompts(1, 17, 16, 33, 3, 90)
    rig = Rig(glm.folder, **TEXT_ONLY)
    assert_equal(rig.run([long], 9), glm.model)
    assert_equal(outputs := rig.run([*prompts, long], 9), glm.model)
    assert list(outputs)[-1].cached_tokens == 80

    rig = Rig(glm.folder, cache_tokens=48, **CHUNKED)
    assert_equal(rig.run(random_prompts(*range(24, 30)), 20), glm.model)
    assert rig.stats.preemptions


def test_blocks_that_are_smaller_than_a_pool(glm):
    rig = Rig(glm.folder, block_size=2, **TEXT_ONLY)
    for _ in range(2):
        assert_equal(outputs := rig.run(random_prompts(31), 4), glm.model)
    assert next(iter(outputs)).cached_tokens == 30


def test_decodes_are_replayed_from_a_tape(glm):
    rig = Rig(glm.folder, **TEXT_ONLY)
    rig.run([[5]], 2)
    rig.runner.model.layers = None  # so that only a tape can run
    assert_equal(rig.run([[7]], 24), glm.model)


def test_mtp_drafts_are_rewound_and_change_no_token(glm):
    prompts = prompts_of(21, 3)
    driver = Recording(glm.folder, MTP)
    assert driver.generate(prompts) == Driver(glm.folder).generate(prompts)
    assert 5 < driver.stats.accepted_tokens < driver.stats.drafted_tokens
    for each in driver.drafts[::5]:
        expected = glm.draft_logits(each.tokens, each.drafts)
        torch.testing.assert_close(each.logits, expected, atol=2e-3, rtol=0)


def test_images_and_offloading_as_served(glm):
    sizes = "--kv-cache-memory-bytes", "400K", "--kv-offloading-size", 0.02
    flags = "--dtype", "float32", "--max-num-batched-tokens", 29, "--max-model-len", 128
    with Server(glm.folder, *flags, *sizes) as server:
        assert ask(server.ready(), glm, [WIDE, TALL])[0] == 0
        assert (
            ask(server, glm, [picture(56, 30, 3), TALL])[0] < 32
        )  # the same tokens, of another image
        for prompt in random_prompts(*[100] * 8):
            server.complete(prompt, max_tokens=1)
        cached, length = ask(server, glm, [WIDE, TALL])
        assert cached == (length - 1) // 16 * 16
        assert server.metric("aioinfer:kv_blocks_loaded_total")


def test_other_weights_load_in_place(tmp_path):
    assert_reloads(TinyGlm(tmp_path / "model").folder, sources=[from_files, from_a_stream])


def test_fp8_in_blocks_as_z_ai_publishes_it(tmp_path):
    """KDA, the indexer and `kv_b_proj` are whole, and are listed without `language_model`."""
    glm = TinyGlm(tmp_path)
    stored = glm.tensors()
    whole = ["visual"]
    latent = r"[134]\.self_attn\.(q_a_proj|q_b_proj|kv_a_proj_with_mqa|o_proj)"
    for key, weight in glm.tensors().items():
        if re.search(rf"layers\.({latent}|\d\.mlp\..*_proj)\.weight", key):
            stored[key], stored[f"{key}_scale_inv"], dense = to_float8_blocks(weight, 16)
            weight.copy_(dense)
        else:
            whole.append(key.replace("language_model.", "").removesuffix(".weight"))
    stated = {"quant_method": "fp8", "weight_block_size": [16, 16], "fmt": "e4m3"}
    glm.save(stored, quantization_config=stated | {"modules_to_not_convert": whole})
    assert_equal(Rig(tmp_path, **TEXT_ONLY).run(random_prompts(30), 4), glm.model)
    assert Driver(tmp_path, MTP).generate(prompts_of(5), 4)


def test_nvfp4_as_nvidia_publishes_it(tmp_path):
    """Dense MLPs and routed experts are quantized. The MTP layer is whole, and is not listed."""
    glm = TinyGlm(tmp_path)
    stored = glm.tensors()
    e2m1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    generator = torch.Generator().manual_seed(1)
    for key, weight in glm.tensors().items():
        if re.search(r"layers\.[0-3]\.mlp\.(experts\.\d\.)?\w+_proj", key):
            codes = torch.randint(16, weight.shape, generator=generator)
            scales = torch.randint(8, 16, (len(weight), weight.shape[1] // 16), generator=generator)
            weight.copy_(torch.cat([e2m1, -e2m1])[codes] * scales.repeat_interleave(16, 1) / 128)
            stored[key] = (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8)
            stored[f"{key}_scale"] = scales.to(torch.float8_e4m3fn)
            stored[f"{key}_scale_2"] = torch.tensor(1 / 128)
            stored[key.replace("weight", "input_scale")] = torch.tensor(0.01)
    modules = "mlp.gate", "mlp.shared_experts*", "self_attn*"
    ignore = [f"model.language_model.layers.{n}.{name}" for n in range(4) for name in modules]
    stated = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    glm.save(stored, quantization_config=stated | {"ignore": [*ignore, "lm_head", "model.visual*"]})
    assert_equal(Rig(tmp_path, **TEXT_ONLY).run(random_prompts(30), 4), glm.model)
    assert Driver(tmp_path, MTP).generate(prompts_of(5), 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mhc": False}, "mhc"),
        ({"hc_mult": 0}, "hc_mult"),
        ({"index_kpool_always_select_tail": False}, "index_kpool_always_select_tail"),
        ({"indexer_types": ["full", "full", "full", "shared"]}, "indexer_types"),
        ({"linear_attn_config": {"safe_gate": False, "gate_lower_bound": None}}, "lower_bound"),
    ],
    ids=str,
)
def test_settings_that_cannot_be_served_are_named(changes, message):
    with pytest.raises(ConfigError, match=message):
        read_spec(CONFIG | {"text_config": LANGUAGE | changes}, "config.json")


@pytest.mark.slow
def test_on_four_ranks_with_mtp_and_an_adapter(glm, tmp_path):
    targets = r".*language_model.*self_attn\.([qkvob]_proj|g_[ab]_proj|q_b_proj|kv_b_proj)"
    adapted = make_adapter(glm.model, tmp_path / "a", target_modules=targets)
    flags = "-tp", 2, "-pp", 2, "--dtype", "float32", "--max-num-batched-tokens", 21
    drafts = "--speculative-config", '{"method": "mtp"}'
    with Server(glm.folder, *flags, *drafts, "--lora-modules", f"a={tmp_path / 'a'}") as server:
        checked = Checked(server.ready(), glm.model)
        [prompt] = random_prompts(50)
        assert [checked.complete(prompt, 8)[1] for _ in range(2)] == [0, 48]
        assert Checked(server, adapted).complete(prompt, model="a")[1] == 0
        ask(server, glm, [WIDE, TALL])


@pytest.mark.slow
def test_tritons_kernels_and_graphs(glm):
    """Triton's interpreter runs the kernels, on a device that replays what it captured."""
    [prompt] = prompts_of(19)
    device = ReplayDevice()
    with device.active():
        driver = Driver(glm.folder, None, device, max_num_batched_tokens=8, **TEXT_ONLY)
        [reply] = driver.generate([prompt], 3, GREEDY)
    assert device.replays >= len(driver.steps)
    assert reply[len(prompt) :] == reference.greedy(glm.model, prompt, 3)
