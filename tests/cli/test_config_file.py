"""`--config`, with files as editors save them."""

import re

import pytest

from aioinfer.cli import flags, usage
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError

FILE = """\
# caf\u00e9
model: a/b
served-model-name: [1.10, no, 010]
revision: 1e3
port: "8001"
max_model_len: 32K
enforce-eager: "True"
enable-prefix-caching: off
tokenizer:
api-key: 0123
allowed-origins: '["x"]'
swap-space: 4
default-chat-template-kwargs: {thinking: no, quiet: "false", v: "1.10", day: 2025-01-02}
hf-overrides:
  rope_theta: 1e6
  layers: [1, "2", null]
hf-overrides.head_dim: 64
chat-template: |
  {{ a }}
"""
MEANT = Config(
    model="a/b",
    served_model_name=("1.10", "no", "010"),
    revision="1e3",
    port=8001,
    max_model_len=32768,
    enforce_eager=True,
    enable_prefix_caching=False,
    api_key=("0123",),
    allowed_origins=("x",),
    default_chat_template_kwargs={
        "thinking": False,
        "quiet": False,
        "v": "1.10",
        "day": "2025-01-02",
    },
    hf_overrides={"rope_theta": 1e6, "layers": [1, 2, None], "head_dim": 64},
    chat_template="{{ a }}\n",
)


@pytest.fixture
def parse(tmp_path):
    def parse(content, *arguments):
        path = tmp_path / "serve.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return flags.parse([*arguments, "--config", str(path)], {"VLLM_API_KEY": "last"}).config

    return parse


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_file_means_what_it_says(parse, encoding, line_end):
    assert parse(FILE.replace("\n", line_end).encode(encoding)) == MEANT


def test_a_file_that_was_pasted(parse):
    text = "port:\u00a01\nmodel: \u201ca/b\u201d\nhf-overrides:\n\u00a0\u00a0a: 1\n"
    assert parse(text) == Config(port=1, model="a/b", hf_overrides={"a": 1}, api_key=("last",))


def test_the_command_line_wins(parse):
    line = "c/d --port 1 --no-enforce-eager --api-key k --rope-theta 5 --no-enable-lora"
    config = parse(FILE + "enable-lora: true\n", *line.split())
    assert (config.model, config.port, config.enforce_eager) == ("c/d", 1, False)
    assert config.api_key == ("k",)
    assert config.hf_overrides == MEANT.hf_overrides | {"rope_theta": 5}
    assert parse(FILE, "--served-model-name", "x", "c/d").model == "a/b"


def test_a_file_of_comments_and_the_documented_one(parse):
    assert parse("# nothing\n") == Config(api_key=("last",))
    example = re.search("```yaml\n(.*?)```", usage.markdown(), re.DOTALL)[1]
    assert parse(example).served_model_name == ("qwen", "2.50")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("max-num-seqs: 1\nmax_num_seqs: 2", "line 2: max-num-seqs is set for the second time"),
        ("hf-overrides:\n a: 1\n a: 2", "line 3: a is set for the second time"),
        ("\nprot: 1", "line 2: There is no flag --prot. Did you mean --port?"),
        ("port: [1, 2]", "line 1: --port takes a single value"),
        ("port: 8,000", "line 1: --port must be a whole number"),
        ("quantization: gguf", "line 1: --quantization must be one of"),
        ("config: other.yaml", "only be given on the command line"),
        ("hf-overrides:\n\ta: 1", "line 2: this is not valid YAML: it has a tab"),
        ("port: 1\n---\nport: 2", "a single document"),
        ("hf-overrides: &a {b: *a}", "alias"),
        ("hf-overrides: " + "[" * 2000, "nested too deeply"),
        ("chat-template: {{ a }}", "in quotes"),
        ('model: "a\\0"', "not UTF-8"),
        ("port: 1\nmodel: \x07", "line 2: remove the control character"),
        (b"port: 1\nmodel: caf\xe9", "line 2: this is not UTF-8"),
        ("\n", "is empty"),
        ("```yaml\nport: 1\n```", "Remove the ``` lines"),
        ("api-key:", "--api-key is empty"),
        ("api-key: []", "--api-key is empty"),
        ("ssl-certfile:", "--ssl-certfile needs a value"),
        ("api-key:s3cret", "a space after"),
        ("api-key: *s3cret", "undefined alias"),
        ("api-key: !s3cret", "quote it"),
        ("api-key: {s3cret}", "single value"),
        ('api-key: "s3cret\nport: 1', "line 1 to 2"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_the_cause_is_named(parse, content, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as caught:
        parse(content)
    assert "serve.yaml" in str(caught.value) and "s3cret" not in str(caught.value)


def test_a_missing_file(tmp_path):
    with pytest.raises(ConfigError, match=r"--config .*absent cannot be read: No such file"):
        flags.parse(["--config", str(tmp_path / "absent")])


@pytest.mark.parametrize(
    "modules",
    [
        "[1.10=/a]",
        "1.10=/a",
        "\n  - name: 1.10\n    path: /a\n    base_model_name:\n",
        "{name: 1.10, path: /a}",
        """['{"name": "1.10", "path": "/a"}']""",
    ],
)
def test_adapters_in_a_file(parse, modules):
    assert parse(f"lora_modules: {modules}").adapter_sources == {"1.10": "/a"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("lora-modules:\n- name: a\n  path: b\n  name: c\n", "line 4: name is set for the second"),
        ("lora-modules:\n- sql: /a\n", "unknown field `sql`"),
        ("allow-runtime-lora: true\nlora-root:\n", "line 2: --lora-root needs a value"),
    ],
)
def test_bad_adapters_in_a_file(parse, text, words):
    with pytest.raises(ConfigError, match=words):
        parse(text)
