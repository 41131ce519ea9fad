"""Every kind of model that pools, on one rank and on several, against transformers."""

import base64
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tokenizers import processors
from transformers import AutoModel, AutoModelForSequenceClassification

from aioinfer.errors import ConfigError
from tests.checkpoint.folders import edit_json, load, write_sentence_files
from tests.families import GEMMA3
from tests.models.lora.making import make_adapter
from tests.servers import Server
from tests.tiny import BOS, EOS, PAD, byte_tokenizer, make_checkpoint

TEXTS = ["a", "cats and dogs", "long " * 30, "long " * 31]
FLAGS = ["--dtype", "float32", "--max-num-batched-tokens", 32]
ENCODER = {"pad_token_id": PAD, "max_position_embeddings": 512}


@torch.no_grad()
def states(model, tokens):
    return model(torch.tensor([tokens])).last_hidden_state[0]


@torch.no_grad()
def logits(model, tokens):
    return model(torch.tensor([tokens])).logits[0]


def unit(vector):
    return vector / vector.norm()


def embed(server, texts, **fields):
    status, reply = server.call("/v1/embeddings", {"input": texts, **fields})
    assert status == 200, reply
    return [each["embedding"] for each in reply["data"]]


def assert_close(found, expected):
    np.testing.assert_allclose(found, torch.stack(expected), atol=2e-4)


@pytest.fixture(scope="module")
def e5(tmp_path_factory):
    """Headless, and with its EOS only in tokenizer_config.json."""
    folder = tmp_path_factory.mktemp("e5")
    model = make_checkpoint(folder, "mistral", AutoModel, sliding_window=8)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"add_eos_token": True}))
    with Server(folder, "-tp", 2, *FLAGS) as server:
        yield model, server.ready()


def test_e5_pools_at_eos_also_when_chunked_cached_or_truncated(e5):
    model, server = e5
    framed = [[BOS, *text.encode(), EOS] for text in TEXTS]
    for inputs in TEXTS, framed:
        assert_close(embed(server, inputs), [unit(states(model, ids)[-1]) for ids in framed])
        cut = [unit(states(model, [*ids[:-1][:5], EOS])[-1]) for ids in framed]
        assert_close(embed(server, inputs, truncate_prompt_tokens=6), cut)
    assert server.metric("vllm:prefix_cache_hits_total") > 0
    assert_close(embed(server, [1, 2]), [unit(states(model, [1, 2])[-1])])  # nothing is added
    left = embed(server, "abcdef", truncate_prompt_tokens=4, truncation_side="left")
    assert_close(left, [unit(states(model, [BOS, *b"ef", EOS])[-1])])


def test_each_side_of_a_pair_is_cut_to_its_own_limit(e5):
    model, server = e5
    body = {"query": "cats and dogs", "documents": ["long " * 9000, "ab"]}
    assert server.call("/v2/rerank", body)[1]["error"]["code"] == "context_length_exceeded"
    _, reply = server.call(
        "/v2/rerank", body | {"max_tokens_per_query": 4, "max_tokens_per_doc": 7}
    )
    query, *texts = (unit(states(model, [BOS, *x, EOS])[-1]) for x in (b"cats", b"long lo", b"ab"))
    results = sorted(reply["results"], key=lambda each: each["index"])
    assert_close([each["relevance_score"] for each in results], [query @ text for text in texts])
    assert results[0]["document"]["text"] == body["documents"][0]


def test_dimensions_and_encodings(e5):
    model, server = e5
    last = states(model, [BOS, 97, EOS])[-1]
    assert_close(embed(server, "a", dimensions=5), [unit(last[:5])])
    assert_close(embed(server, "a", normalize=False), [last])
    [packed] = embed(server, "a", encoding_format="base64")
    assert np.array_equal(
        np.frombuffer(base64.b64decode(packed), "<f4"), np.float32(embed(server, "a")[0])
    )
    command = server.await_log(r"Try: (curl .*)")[1]
    assert b'"embedding"' in subprocess.run(command, shell=True, capture_output=True).stdout


@pytest.mark.parametrize(
    ("path", "body", "complaint"),
    [
        ("/v1/embeddings", {}, "`input`"),
        ("/v1/embeddings", {"input": []}, "`input`"),
        ("/v1/embeddings", {"input": ["a", [1]]}, "`input`"),
        ("/v1/embeddings", {"input": [[1], []]}, "Input 1 is empty"),
        ("/v1/embeddings", {"input": [-1]}, "token id -1"),
        ("/v1/embeddings", {"input": [2**30]}, "token id"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "2,048"),
        ("/v1/embeddings", {"input": "a" * 5_000_000}, "maximum context length"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, "`dimensions`"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "no room"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "`encoding_format`"),
        ("/score", {"text_1": ["a", "b"], "text_2": "c"}, "`text_1`"),
        ("/score", {"text_1": "a"}, "`text_2`"),
        ("/rerank", {"query": "a", "documents": []}, "`documents`"),
        ("/classify", {"input": "a"}, "It serves /v1/embeddings, /v1/score, /v1/rerank."),
        ("/v1/completions", {"prompt": "a"}, "It serves /v1/embeddings"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests(e5, path, body, complaint):
    status, reply = e5[1].call(path, body)
    assert status == 400 and complaint in reply["error"]["message"]


def test_a_mean_over_chunks_beside_generation_that_preempts_it(tiny):
    pool = ["--kv-cache-memory-bytes", 208 * 1024, "--pooler-config", '{"pooling_type": "MEAN"}']
    expected = [unit(states(tiny.model, [BOS, *text.encode()]).mean(0)) for text in TEXTS]
    with Server(tiny.folder, *FLAGS, *pool) as server, ThreadPoolExecutor() as threads:
        alone = server.ready().tokens([[1], [2]], max_tokens=150)
        beside = threads.submit(server.tokens, [[1], [2]], max_tokens=150)
        for _ in range(4):
            assert_close(embed(server, TEXTS), expected)
        assert beside.result() == alone
        server.await_idle()


@pytest.mark.parametrize(("family", "ranks"), [("bert", "-tp 2 -pp 2"), ("xlm-roberta", "")])
def test_encoders_with_an_adapter(family, ranks, tmp_path):
    model = make_checkpoint(tmp_path, family, AutoModel, **ENCODER)
    targets = r"encoder.*(query|key|value|dense)"
    adapted = make_adapter(model, tmp_path / "lora", target_modules=targets)
    modules = ["--lora-modules", f"tuned={tmp_path / 'lora'}"]
    with Server(tmp_path, *FLAGS, *ranks.split(), *modules) as server:
        assert "no KV cache" in server.ready().log
        for name, reference in (None, model), ("tuned", adapted):
            expected = [unit(states(reference, [BOS, *text.encode()])[0]) for text in TEXTS]
            assert_close(embed(server, TEXTS, model=name), expected)


@pytest.mark.parametrize(
    ("family", "settings"), [("roberta", ENCODER), ("qwen3", {"pad_token_id": EOS})]
)
def test_classifiers(family, settings, tmp_path):
    labels = {0: "bad", 1: "fair", 2: "good"}
    kind = AutoModelForSequenceClassification
    model = make_checkpoint(tmp_path, family, kind, id2label=labels, **settings)
    prompts = [[BOS, *text.encode(), EOS] for text in TEXTS]
    expected = [logits(model, prompt) for prompt in prompts]
    with Server(tmp_path, *FLAGS) as server:
        data = server.ready().call("/classify", {"input": prompts})[1]["data"]
        assert_close([each["probs"] for each in data], [line.softmax(0) for line in expected])
        assert [each["label"] for each in data] == [labels[int(x.argmax())] for x in expected]
        assert server.call("/v1/score", {"text_1": "a", "text_2": "b"})[0] == 400
        for path, key in ("/pooling", "data"), ("/invocations", "probs"):
            data = server.call(path, {"input": prompts})[1]["data"]
            assert_close([each[key] for each in data], [line.softmax(0) for line in expected])

        # As a reward model is asked.
        body = {"messages": [{"role": "user", "content": "hi"}], "use_activation": False}
        [raw] = server.call("/classify", body)[1]["data"]
        assert_close([raw["probs"]], [logits(model, [BOS, *b"[user]hi\n"])])


BOTH_WAYS = {
    "distilbert": {"hidden_dim": 96},
    "mpnet": {"pad_token_id": 1},
    "nomic_bert": {"num_key_value_heads": 4},
    "modernbert": {"num_hidden_layers": 4, "local_attention": 16, "classifier_pooling": "mean"},
    "qwen2": {"is_causal": False},
    "mistral": {"is_causal": False, "sliding_window": 8},
    "gemma3_text": GEMMA3 | {"use_bidirectional_attention": True},
}


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        *((family, "") for family in BOTH_WAYS),
        *(pytest.param(each, "-tp 2 -pp 2", marks=pytest.mark.slow) for each in BOTH_WAYS),
        *(pytest.param(each, "--kernels triton", marks=pytest.mark.slow) for each in BOTH_WAYS),
    ],
)
def test_models_that_attend_both_ways(family, flags, tmp_path):
    model = make_checkpoint(tmp_path, family, AutoModel, **ENCODER | BOTH_WAYS[family])
    write_sentence_files(tmp_path, {"pooling_mode": "mean"})
    texts = [*TEXTS, "longer " * 50]
    gpu = 90 if "triton" in flags else None
    expected = [unit(states(model, [BOS, *text.encode()]).mean(0)) for text in texts]
    with Server(tmp_path, *FLAGS, *flags.split(), emulate=gpu) as server:
        assert_close(embed(server.ready(), texts), expected)
        assert server.call("/v1/completions", {"prompt": "a"})[0] == 400


@pytest.mark.parametrize("family", ["distilbert", "mpnet", "modernbert"])
def test_more_encoders_classify(family, tmp_path):
    kind = AutoModelForSequenceClassification
    model = make_checkpoint(tmp_path, family, kind, **ENCODER | BOTH_WAYS[family])
    expected = [logits(model, [BOS, *text.encode()]).softmax(0) for text in TEXTS]
    with Server(tmp_path, *FLAGS) as server:
        data = server.ready().call("/classify", {"input": TEXTS})[1]["data"]
        assert_close([each["probs"] for each in data], expected)


def test_dense_modules_follow_the_pooling(tmp_path):
    model = make_checkpoint(tmp_path, "bert", AutoModel, **ENCODER)
    write_sentence_files(tmp_path, {"pooling_mode": "mean"}, ("Dense", "Dense", "Normalize"))
    wide, narrow = torch.nn.Linear(64, 80), torch.nn.Linear(80, 70, bias=False)
    identity = {"activation_function": "torch.nn.modules.linear.Identity", "bias": False}
    for place, layer, settings in (2, wide, {}), (3, narrow, identity):
        (folder := tmp_path / f"{place}_Dense").mkdir()
        sizes = {"in_features": layer.in_features, "out_features": layer.out_features}
        (folder / "config.json").write_text(json.dumps(sizes | settings))
        save_file(layer.state_dict(prefix="linear."), folder / "model.safetensors")
    with torch.no_grad():
        means = [states(model, [BOS, *text.encode()]).mean(0) for text in TEXTS]
        expected = [narrow(wide(mean).tanh()) for mean in means]
    with Server(tmp_path, *FLAGS) as server:
        assert_close(embed(server.ready(), TEXTS), [*map(unit, expected)])
        assert_close(embed(server, TEXTS, dimensions=66), [unit(each[:66]) for each in expected])

    edit_json(tmp_path / "3_Dense/config.json", in_features=64)
    with pytest.raises(ConfigError, match=r"3_Dense.*calls for \(70, 64\)"):
        load(tmp_path)
    (tmp_path / "2_Dense/model.safetensors").unlink()
    with pytest.raises(ConfigError, match="needs its weights as safetensors"):
        load(tmp_path)


VLLMS_OVERRIDE = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}


@pytest.mark.parametrize(
    "flags", [[], ["--runner", "pooling", "--hf-overrides", json.dumps(VLLMS_OVERRIDE)]]
)
def test_qwen3_reranker_scores_as_its_model_card_does(flags, tmp_path):
    model = make_checkpoint(tmp_path, "qwen3", vocab_size=261, tie_word_embeddings=not flags)
    (tokenizer := byte_tokenizer()).add_tokens(["no", "yes"])
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()  # Qwen's adds nothing
    tokenizer.save_pretrained(tmp_path)
    before = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n<Instruct>: {}\n<Query>: cats?\n"
    )
    after = "<Document>: {}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    usual = "Given a web search query, retrieve relevant passages that answer the query"

    def check(instruction, texts, /, **body):
        prompts = [tokenizer.encode(before.format(instruction) + after.format(x)) for x in texts]
        expected = [logits(model, each)[-1, -2:].softmax(0)[1] for each in prompts]
        results = server.call("/v1/rerank", {"query": "cats?", "documents": TEXTS[:2]} | body)[1]
        results = sorted(results["results"], key=lambda each: each["index"])
        assert_close([each["relevance_score"] for each in results], expected)

    with Server(tmp_path, *FLAGS, *flags) as server:
        server.ready()
        check(usual, TEXTS[:2])
        check("Find pets", TEXTS[:2], instruction="Find pets")
        check(usual, ["a", "cats"], max_tokens_per_doc=4)
        check("Mine", ["b"], query=before.format("Mine"), documents=[after.format("b")])
