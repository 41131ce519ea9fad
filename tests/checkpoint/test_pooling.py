"""Embedders and classifiers: their heads, their tensors, and how they pool."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from aioinfer.checkpoint.pooling import Pooler
from aioinfer.errors import ConfigError
from tests.checkpoint.folders import edit_json, load, write_sentence_files

SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 66,
}
DECODER = {"num_key_value_heads": 1, "head_dim": 8}
CLASSIFIER = "BertForSequenceClassification"
IDENTITY, SIGMOID = "torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Sigmoid"


def build(architecture, **changes):
    kind = getattr(transformers, architecture)
    decoder = {} if "bert" in architecture.lower() else DECODER
    return kind(kind.config_class(**SIZES | decoder | changes))


def describe(folder, architecture, **changes):
    """Only a config.json, which may hold what transformers would not write."""
    model_type = getattr(transformers, architecture).config_class.model_type
    settings = SIZES | DECODER | {"model_type": model_type, "architectures": [architecture]}
    (folder / "config.json").write_text(json.dumps(settings | changes))
    return folder


def read(folder, **flags):
    return load(folder, load_format="dummy", **flags)[0]


@pytest.mark.parametrize(
    ("architecture", "head", "first_position"),
    [
        ("MistralModel", None, None),
        ("Qwen3ForSequenceClassification", "labels", None),
        ("BertModel", None, 0),
        ("BertForMaskedLM", None, 0),
        (CLASSIFIER, "labels", 0),
        ("RobertaForMaskedLM", None, 2),
        ("RobertaForSequenceClassification", "labels", 2),
        ("XLMRobertaModel", None, 2),
        ("XLMRobertaForSequenceClassification", "labels", 2),
    ],
)
def test_the_index_finds_the_parameters_of_transformers(
    tmp_path, architecture, head, first_position
):
    model = build(architecture, num_labels=3)
    for weight in model.parameters():
        torch.nn.init.normal_(weight)
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    checkpoint, index = load(tmp_path)
    spec = checkpoint.spec
    assert (spec.head, spec.labels) == (head, 3 if head else 0)
    assert getattr(spec, "first_position", None) == first_position
    assert spec.max_length == 66 - (first_position or 0)
    assert spec.encoder == (first_position is not None)
    assert checkpoint.pooler.method == ("last" if first_position is None else "cls")
    assert checkpoint.pooler.normalize == (head is None)

    expected = dict(model.base_model.named_parameters())
    if head is None:
        expected = {name: value for name, value in expected.items() if "pooler" not in name}
    elif first_position is None:
        expected |= model.score.named_parameters("score")
    elif first_position == 0:
        expected |= model.classifier.named_parameters("classifier")
    else:
        expected |= model.classifier.dense.named_parameters("classifier.dense")
        expected |= model.classifier.out_proj.named_parameters("classifier")
    assert index.keys() == expected.keys()
    for name, stored in index.items():
        assert torch.equal(load_file(stored.file)[stored.key], expected[name]), name


def test_the_first_berts_call_their_norms_gamma_and_beta(tmp_path):
    weights = build("BertModel").state_dict()
    old = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for name, value in weights.items()
    }
    save_file(old, describe(tmp_path, "BertForMaskedLM") / "model.safetensors")
    index = load(tmp_path)[1]
    assert index["embeddings.LayerNorm.weight"].key == "bert.embeddings.LayerNorm.gamma"
    assert index["encoder.layer.1.output.LayerNorm.bias"].key.endswith("1.output.LayerNorm.beta")


def test_a_classifier_without_its_head_is_refused(tmp_path):
    build("RobertaModel").save_pretrained(tmp_path)  # whose pooler must not stand in for it
    edit_json(tmp_path / "config.json", architectures=["RobertaForSequenceClassification"])
    with pytest.raises(ConfigError, match=r"lacks classifier\.dense\.weight"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "changes", "words"),
    [
        ("BertModel", {"position_embedding_type": "relative_key"}, "'relative_key'"),
        ("BertModel", {"is_decoder": True}, "is_decoder"),
        ("BertModel", {"hidden_act": "mish"}, "'mish'"),
        ("BertModel", {"num_attention_heads": 3}, "multiple"),
        ("BertModel", {"type_vocab_size": 0}, "type_vocab_size"),
        ("BertModel", {"quantization_config": {"bits": 8}}, "quantized"),
        ("BertForTokenClassification", {}, "TokenClassification.*BertForSequenceClassification"),
        ("RobertaForCausalLM", {}, "RobertaForCausalLM"),
        ("RobertaModel", {"pad_token_id": None}, "pad_token_id"),
        ("RobertaModel", {"pad_token_id": 65}, "positions"),
        (CLASSIFIER, {"num_labels": 10**9}, "num_labels"),
        (CLASSIFIER, {"id2label": {"1": "a", "2": "b"}}, "count from 0"),
        (CLASSIFIER, {"sbert_ce_default_activation_function": "torch.nn.Tanh"}, "Tanh"),
        (CLASSIFIER, {"sentence_transformers": {"activation_fn": "mine.Sigmoid"}}, "mine"),
    ],
)
def test_refused_configs(tmp_path, architecture, changes, words):
    with pytest.raises(ConfigError, match=rf"config\.json .*{words}"):
        read(describe(tmp_path, architecture, **changes))


@pytest.mark.parametrize("name", ["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu"])
def test_an_encoders_activation_is_that_of_transformers(tmp_path, name):
    ours = read(describe(tmp_path, "BertModel", hidden_act=name)).spec.activation
    functions = {"gelu": torch.nn.GELU(), "gelu_tanh": torch.nn.GELU("tanh"), "relu": torch.relu}
    points = torch.linspace(-4, 4, 33)
    expected = transformers.activations.ACT2FN[name](points)
    torch.testing.assert_close(functions[ours](points), expected)


@pytest.mark.parametrize(
    ("architecture", "has_files", "flags", "head"),
    [
        ("Qwen3ForCausalLM", False, {}, "tokens"),
        ("Qwen3ForCausalLM", True, {}, None),
        ("Qwen3ForCausalLM", True, {"runner": "generate"}, "tokens"),
        ("Qwen3ForCausalLM", False, {"runner": "pooling"}, None),
        ("Qwen3ForCausalLM", False, {"convert": "embed"}, None),
        ("Qwen3Model", False, {}, None),
        ("Qwen3Model", False, {"runner": "generate"}, "tokens"),
        (CLASSIFIER, False, {"runner": "pooling"}, "labels"),
        (CLASSIFIER, False, {"convert": "classify"}, "labels"),
        (CLASSIFIER, False, {"convert": "embed"}, None),
    ],
)
def test_which_head_is_served(tmp_path, architecture, has_files, flags, head):
    describe(tmp_path, architecture, tie_word_embeddings=True)
    if has_files:
        write_sentence_files(tmp_path, {"pooling_mode": "lasttoken"})
    spec = read(tmp_path, **flags).spec
    assert (spec.head, spec.tied_head, bool(spec.labels)) == (
        head,
        head == "tokens",
        head == "labels",
    )


@pytest.mark.parametrize(
    ("architecture", "flags", "words"),
    [
        ("MistralModel", {"runner": "generate"}, "bare backbone, which cannot generate"),
        ("BertForMaskedLM", {"runner": "generate"}, "encoder, which cannot generate"),
        ("LlamaForSequenceClassification", {"runner": "generate"}, "classifier, which cannot"),
        ("LlamaForCausalLM", {"convert": "classify"}, "no classification head"),
    ],
)
def test_a_head_that_is_not_there(tmp_path, architecture, flags, words):
    with pytest.raises(ConfigError, match=words):
        read(describe(tmp_path, architecture), **flags)


@pytest.mark.parametrize(
    ("pooling", "method"),
    [
        ({"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}, "mean"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "cls"),
        ({"pooling_mode_lasttoken": True, "include_prompt": False}, "last"),
        ({"pooling_mode": "lasttoken", "pooling_mode_max_tokens": True}, "last"),
        ({"pooling_mode": ["cls"], "embedding_dimension": 16}, "cls"),
        ({"word_embedding_dimension": 16}, "mean"),
    ],
)
@pytest.mark.parametrize("after", [(), ("Normalize",)])
def test_old_and_new_spellings(tmp_path, pooling, method, after):
    write_sentence_files(describe(tmp_path, "BertModel"), pooling, after)
    assert read(tmp_path).pooler == Pooler(method=method, normalize=bool(after))


@pytest.mark.parametrize(
    ("backbone", "tokenizer_limit", "length"),
    [
        ({"max_seq_length": 32}, 16, 32),
        ({"max_seq_length": 512}, 16, None),
        ({}, 16, 16),
        ({"max_seq_length": None}, 10**30, None),
    ],
)
def test_the_length_that_texts_are_cut_to(tmp_path, backbone, tokenizer_limit, length):
    write_sentence_files(describe(tmp_path, "BertModel"), {}, do_lower_case=True, **backbone)
    (tmp_path / "tokenizer_config.json").write_text(f'{{"model_max_length": {tokenizer_limit}}}')
    checkpoint = read(tmp_path)
    assert (checkpoint.spec.default_length, checkpoint.pooler.lowercase) == (length, True)


PROMPT = {"prompts": {"query": "q: "}, "default_prompt_name": "query"}


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "pools by max"),
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "pools by weightedmean"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, "cls and mean"),
        ("1_Pooling/config.json", {"pooling_mode_cls_token": "false"}, "not a boolean"),
        ("1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("config_sentence_transformers.json", PROMPT, "'q: ' before each text"),
        ("config_sentence_transformers.json", {"truncate_dim": 8}, "truncate_dim"),
    ],
)
def test_other_pooling_is_refused_unless_the_flag_replaces_it(tmp_path, file, changes, words):
    write_sentence_files(describe(tmp_path, "BertModel"), {})
    edit_json(tmp_path / file, **changes)
    with pytest.raises(ConfigError, match=f"{file} .*{words}"):
        read(tmp_path)
    assert read(tmp_path, pooler_config={"pooling_type": "LAST"}).pooler == Pooler(method="last")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"after": ("Normalize", "Dense")}, "Transformer, Pooling, Normalize, Dense"),
        ({"tokenizer_args": {"add_eos_token": True}}, "add_eos_token in tokenizer_args"),
        ({"max_seq_length": 0}, "max_seq_length"),
    ],
)
def test_what_no_flag_can_mend(tmp_path, settings, words):
    write_sentence_files(describe(tmp_path, "BertModel"), {}, **settings)
    with pytest.raises(ConfigError, match=words):
        read(tmp_path, pooler_config={"pooling_type": "MEAN"})


def test_pooling_is_not_guessed_when_its_file_is_missing(tmp_path):
    write_sentence_files(describe(tmp_path, "BertModel"), {})
    (tmp_path / "1_Pooling/config.json").unlink()
    with pytest.raises(ConfigError, match=r"1_Pooling/config\.json is missing"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("flag", "pooler"),
    [
        ({"normalize": False}, Pooler(method="mean", normalize=False)),
        ({"use_activation": False, "dimensions": None}, Pooler(method="mean", normalize=False)),
        ({"seq_pooling_type": "cls", "softmax": False}, Pooler(method="cls")),
    ],
)
def test_the_flag_changes_only_what_it_names(tmp_path, flag, pooler):
    write_sentence_files(describe(tmp_path, "BertModel"), {})
    assert read(tmp_path, pooler_config=flag).pooler == pooler


@pytest.mark.parametrize(
    ("changes", "activation"),
    [
        ({}, "softmax"),
        ({"num_labels": 1}, "sigmoid"),
        ({"num_labels": 1, "problem_type": "regression"}, "identity"),
        ({"problem_type": "multi_label_classification"}, "sigmoid"),
        ({"num_labels": 1, "sbert_ce_default_activation_function": IDENTITY}, "identity"),
        ({"sentence_transformers": {"activation_fn": SIGMOID, "version": "4.1"}}, "sigmoid"),
    ],
)
def test_a_classifiers_activation(tmp_path, changes, activation):
    describe(tmp_path, CLASSIFIER, **changes)
    assert read(tmp_path).pooler.activation == activation
    assert read(tmp_path, pooler_config={"use_activation": False}).pooler.activation == "identity"


def test_a_cross_encoder_as_new_versions_save_it(tmp_path):
    describe(tmp_path, CLASSIFIER, num_labels=1)
    write_sentence_files(tmp_path, None, (), transformer_task="sequence-classification")
    edit_json(tmp_path / "config_sentence_transformers.json", activation_fn=IDENTITY)
    assert read(tmp_path).pooler == Pooler(method="cls", normalize=False, labels=("LABEL_0",))


def test_a_decoders_labels_and_padding(tmp_path):
    labels = {"1": "good", "0": "bad"}
    describe(tmp_path, "LlamaForSequenceClassification", id2label=labels, pad_token_id=7)
    assert read(tmp_path).pooler == Pooler(
        normalize=False, labels=("bad", "good"), activation="softmax", padding=7
    )
