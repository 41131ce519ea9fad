"""Qwen4 as real servers run it: on several ranks, with drafts, adapters and replicas."""

import json
from pathlib import Path

import pytest

from tests.models import test_bfloat16
from tests.models.hybrid.test_serving import NGRAM, Checked, check_crowd, serving
from tests.models.lora.making import make_adapter
from tests.models.qwen4.making import (
    FLASH_NEXT,
    NO_ROUTING,
    Mtp,
    condition,
    make_qwen4,
    require_qwen4,
)
from tests.models.test_parity import random_prompts
from tests.multimodal.making import SEEING, SeeingModel, qwen
from tests.multimodal.test_families import FLAGS, OTHER, TALL, WIDE, ask
from tests.servers import Server

pytestmark = pytest.mark.slow

CHUNKED = ["--max-num-batched-tokens", 24, "--block-size", 4]
MTP = ["--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 2})]
ADAPTED = ["q_proj", "o_proj", "in_proj_z", "key_proj", "value_proj"]


def test_four_ranks_with_rewound_drafts_and_an_adapter(tmp_path):
    """Each stage has a table of n-grams and a sparse layer."""
    model = make_qwen4(tmp_path / "base", "odd", **NO_ROUTING)
    adapted = make_adapter(model, tmp_path / "a", target_modules=ADAPTED)
    flags = ["-tp", 2, "-pp", 2, *CHUNKED, *NGRAM, "--lora-modules", f"a={tmp_path / 'a'}"]
    with serving(model, *flags) as checked:
        check_crowd(checked, 30)
        [prompt] = random_prompts(50)
        assert [checked.complete(prompt)[1] for _ in range(2)] == [0, 48]
        assert Checked(checked.server, adapted).complete(prompt, model="a")[1] == 0


def test_mtp_on_the_second_stage(tmp_path):
    model = make_qwen4(tmp_path, **NO_ROUTING)
    Mtp(model).save(tmp_path)
    with serving(model, "-pp", 2, *CHUNKED, *MTP) as checked:
        checked.complete(*random_prompts(30), 20)
        assert checked.server.metric("vllm:spec_decode_num_draft_tokens_total")


def test_images_chunked_cached_and_told_apart(tmp_path, monkeypatch):
    """Runs of keys straddle the images' edges, and turn as their first token does."""
    require_qwen4()
    how = qwen("Qwen4Exp", FLASH_NEXT | NO_ROUTING, {"num_position_embeddings": 16})
    monkeypatch.setitem(SEEING, "qwen4", how)
    seeing = SeeingModel(tmp_path, "qwen4")
    embedding = seeing.model.model.language_model.layers[1].ple.ple_embedding
    seeing.model._init_weights(embedding)  # restores the hash's constants
    condition(seeing.model)
    seeing.model.save_pretrained(tmp_path)
    with Server(tmp_path, *FLAGS, "--max-num-batched-tokens", 13) as server:
        assert ask(server.ready(), seeing, [WIDE, TALL])[0] == 0
        cached, length = ask(server, seeing, [WIDE, TALL])
        assert cached == (length - 1) // 4 * 4
        assert ask(server, seeing, [OTHER, TALL])[0] < 40


def test_bfloat16_through_the_kernels_of_a_gpu(tmp_path, record_property, monkeypatch):
    """Every key and every expert is chosen, so that rounding changes no choice."""
    layers = {"num_hidden_layers": 2, "full_attention_interval": 2, "ple_layer_ids": [1]}
    make_qwen4(tmp_path, indexer_budget=64, **NO_ROUTING, **layers)
    monkeypatch.setattr(test_bfloat16, "EVERY_MODELS_KERNELS", set())  # Qwen4 has no plain norm
    kernels = {"_inject_and_norm", "_embed_ngrams", "_norm_and_rotate"}
    test_bfloat16.check_accuracy(record_property, tmp_path, random_prompts(40, 5), kernels)


def test_replicas_share_one_table(tmp_path):
    model = make_qwen4(tmp_path, **NO_ROUTING)
    with serving(model, "-dp", 2, "-tp", 2) as checked:
        checked.complete(*random_prompts(20), n=2)
        pids = [checked.server.pid, *(checked.server.worker(rank).pid for rank in (1, 2, 3))]
        first, second, *others = map(mapped_tables, pids)
        assert len(first) == len(second) == 1 and first != second
        assert others == [first, second]


def mapped_tables(pid):
    """The offset, device and inode of each table that a process has mapped."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return [line.split()[2:5] for line in lines if "memfd:tables" in line]
