"""Command lines, as vLLM takes them and as people paste them."""

import re
import shlex
import subprocess
import sys

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioinfer import __version__
from aioinfer.cli import flags, usage, vllm_flags
from aioinfer.cli.options import all_options
from aioinfer.config.model import DEFAULT_MODEL
from aioinfer.config.server import Config
from aioinfer.config.speculation import speculation_limits
from aioinfer.errors import ConfigError
from tests.fuzz import fuzz
from tests.servers import ROOT

YARN = {"rope_type": "yarn", "factor": 4.0}


def parse(line, **environment):
    return flags.parse(shlex.split(line) if isinstance(line, str) else line, environment)


def refusal(line, **environment):
    with pytest.raises(ConfigError) as caught:
        parse(line, **environment)
    return str(caught.value)


def test_a_command_line_of_vllm():
    invocation = parse(
        """serve Qwen/Qwen2.5-72B-Instruct --host 0.0.0.0 --port=8001 --tensor_parallel_size 4
        --swap-space 16 --served-model-name qwen gpt-4 --gpu-memory-utilization .95 -O3
        --distributed-executor-backend mp --disable-log-requests --kv-cache-dtype auto -dp 1
        --no-enable-chunked-prefill --cuda-graph-sizes 1 2 4 --trust-remote-code -cc.mode=0"""
    )
    assert invocation.config == Config(
        model="Qwen/Qwen2.5-72B-Instruct",
        host="0.0.0.0",
        port=8001,
        tensor_parallel_size=4,
        served_model_name=("qwen", "gpt-4"),
        gpu_memory_utilization=0.95,
        trust_remote_code=True,
    )
    [notice] = invocation.notices
    assert notice.endswith(
        ": --swap-space, --optimization-level, --distributed-executor-backend, "
        "--enable-chunked-prefill, --cuda-graph-sizes, --compilation-config"
    )


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("--max-model-len 32k", {"max_model_len": 32000}),
        ("--max-model-len 32K", {"max_model_len": 32768}),
        ("--max-model-len 25.6k", {"max_model_len": 25600}),
        ("--max-model-len 8 --max-model-len auto", {}),
        ("--max-model-len -1", {}),
        ("--max-logprobs -1", {"max_logprobs": 1 << 20}),
        ("--kv-cache-memory=2G", {"kv_cache_memory_bytes": 2 << 30}),
        ("--tensor-parallel 2 --pp 3", {"tensor_parallel_size": 2, "pipeline_parallel_size": 3}),
        ("--seed -9223372036854775807", {"seed": 1 - 2**63}),
        ("--seed None --revision ''", {}),
        ("--host ''", {"host": ""}),
        ("--block-size 32 --ssl-cert-reqs 2", {"block_size": 32, "ssl_cert_reqs": 2}),
        ("--no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("--enable_prefix_caching=False", {"enable_prefix_caching": False}),
        ("--disable-prefix-caching", {"enable_prefix_caching": False}),
        ("--disable_prefix_cach", {"enable_prefix_caching": False}),
        ("--disable-prefix-caching --no-disable-prefix-caching", {}),
        ("--disable-log-stats --enable-log-stats --enable-lora --disable-lora", {}),
        ("--disable-uvicorn-access-log --enable-uvicorn-access-log", {}),
        ("--disable-sleep-mode --enable-sliding-window --disable-chunked-prefill", {}),
        ("--release-weight-page-cache --enable-prefill-hold", {}),
        ("--tokenizer-mode deepseek_v4", {"tokenizer_mode": "deepseek_v4"}),
        (
            "-q modelopt_fp4 --kv-cache-dtype fp8_ds_mla",
            {"quantization": "modelopt_fp4", "kv_cache_dtype": "fp8"},
        ),
        ("-q fp8_per_channel", {"quantization": "fp8"}),
        ("--quantization-config.moe.activation mxfp8 --additional-config.decode_backend x", {}),
        (
            """--reasoning-config '{"reasoning_parser": "qwen3", "reasoning_end_str": ""}'""",
            {"structured_outputs_config": {"reasoning_parser": "qwen3"}},
        ),
        ("-dp 4 -dpl 4 -dpa 10.0.0.1", {"data_parallel_size": 4}),
        (
            "-dp 4 -dpl 2 -dpa 10.0.0.1",
            {"data_parallel_size": 4, "nnodes": 2, "master_addr": "10.0.0.1"},
        ),
        (
            "-dp 6 -dpl 2 -dpr 4 -dpa head -dpp 13345",
            {
                "data_parallel_size": 6,
                "nnodes": 3,
                "node_rank": 2,
                "master_addr": "head",
                "master_port": 13345,
            },
        ),
        ("--attention-backend TRITON_ATTN", {"attention_backend": "TRITON_ATTN"}),
        ("-ac.backend TORCH_SDPA -ac.other 1", {"attention_backend": "TORCH_SDPA"}),
        ("""-ac '{"backend": "TORCH_SDPA", "other": 1}'""", {"attention_backend": "TORCH_SDPA"}),
        ("--enforce-eager True", {"enforce_eager": True}),
        ("--no-disable-log-requests", {"enable_log_requests": True}),
        ("--disable-uvicorn-access-log", {"disable_access_log": True}),
        ("--uvicorn-log-level trace", {"log_level": "debug"}),
        ("--log-level WARNING", {"log_level": "warning"}),
        ("""--allowed-origins '["a", "b"]'""", {"allowed_origins": ("a", "b")}),
        ("--allowed-origins '[]'", {"allowed_origins": ()}),
        ("--served-model-name 1.10 a_b -- ", {"served_model_name": ("1.10", "a_b")}),
        ("--chat-template ' {{ a }}\u00a0\u2013b\n'", {"chat_template": " {{ a }}\u00a0\u2013b\n"}),
        ("\u2013port 1 \u2014max\u2013num\u2011seqs=2", {"port": 1, "max_num_seqs": 2}),
        ("-\u2013port 1 \u2212tp 2", {"port": 1, "tensor_parallel_size": 2}),
        ("--port\u00a01\u00a0--revision\u00a0v\u00a0", {"port": 1, "revision": "v"}),
        ("'--port 1' \\ --revision 'v\r' '\r'", {"port": 1, "revision": "v"}),
        ("--served-model-name \u201cmy model\u201d", {"served_model_name": ("my model",)}),
        ("--enable-lora --no-enable-lora -q None --task auto --nnodes 1", {}),
        ("--device-memory-utilization .5", {"gpu_memory_utilization": 0.5}),
        ("--max-num-s 4 --async", {"max_num_seqs": 4}),
        ("-dp 1 --data-parallel-rpc-port 13345 --no-grpc", {}),
        ("--task generate --convert none", {"runner": "generate"}),
        ("--task embed", {"convert": "embed"}),
        ("--task score", {"runner": "pooling"}),
        ("--task reward", {"convert": "classify"}),
        ("--override-pooler-config.normalize false", {"pooler_config": {"normalize": False}}),
        ("--fully-sharded-loras --lora-dtype float16 --max-lora-rank 64", {"max_lora_rank": 64}),
    ],
)
def test_spellings(line, fields):
    assert parse(f"a/b {line}").config == Config(model="a/b", **fields)


@pytest.mark.parametrize(
    "line",
    [
        """--hf-overrides '{"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}'""",
        """--rope-scaling '{"rope_type":"yarn","factor":4.0}' --hf-overrides {}""",
        "--hf_overrides.rope_scaling.rope_type yarn --hf-overrides.rope_scaling.factor=4.0",
        "--rope-scaling \u2018{\u201crope_type\u201d: \u201cyarn\u201d,\u201cfactor\u201d:4}\u2019",
        """--rope-scaling\u00a0'{"rope_type":\u00a0"yarn",\u00a0"factor":\u00a04}'""",
    ],
)
def test_json(line):
    assert parse(f"{line} a/b").config == Config(model="a/b", hf_overrides={"rope_scaling": YARN})


def test_dotted_values_have_the_type_that_they_spell():
    line = "--hf-overrides.a False --hf-overrides.b+ 1,x --hf-overrides.b+=null --rope-theta 1e6"
    assert parse(line).config.hf_overrides == {"a": False, "b": [1, "x", None], "rope_theta": 1e6}


@pytest.mark.parametrize(
    "line",
    [
        "a/b --served-model-name x",
        "serve --served-model-name x a/b",
        "--served-model-name x a/b --swap-space 4",
        "--served-model-name=x a/b",
        "--served-model-name x --enable-chunked-prefill a/b",
        "--served-model-name x --ignore-patterns *.pt a/b",
        "--model a/b --served-model-name x",
        "a/b --model a/b --served-model-name x",
        "serve\u00a0a/b --served-model-name x",
    ],
)
def test_the_model_is_found(line):
    assert parse(line).config == Config(model="a/b", served_model_name=("x",))


def test_the_default_model_is_announced():
    invocation = parse("doctor --json --served-model-name a/b")
    assert (invocation.command, invocation.json) == ("doctor", True)
    assert invocation.config.model == DEFAULT_MODEL and DEFAULT_MODEL in invocation.notices[0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--served-model-name x y", "last word after --served-model-name"),
        ("a/b --port 1 c/d", "'a/b' and 'c/d'"),
        ("a/b --model c/d", "Two models"),
        ("serve ''", "--model is empty"),
        ("--prot 1", "Did you mean --port?"),
        ("--max-num 1", "--max-num-seqs or --max-num-batched-tokens"),
        ("--port", "--port needs a value"),
        ("--swap-space --port 1", "--swap-space needs a value"),
        ("--port 70000", "--port must be <= 65535"),
        ("--port 80.5", "whole number"),
        ("--seed \u22125", "whole number"),
        ("--seed 18446744073709551616", "--seed must be <="),
        ("--step-timeout nan", "must be a number"),
        ("--gpu-memory-utilization 90", "must be <= 1.0"),
        ("--dtype fp8", "one of auto, bfloat16"),
        ("--enforce-eager=maybe", "true or false"),
        ("--ssl-certfile ''", "--ssl-certfile is empty"),
        ("--port.a 1", "does not take JSON"),
        ("--hf-overrides {a:1}", "double quotes inside"),
        ("--hf-overrides [1]", "takes a JSON object"),
        ("--hf-overrides" + ".a" * 300 + " 1", "cannot be used"),
        ("--allowed-origins [1]", "list of strings"),
        ("--revision \udcff", "not UTF-8"),
        ("--json", "aioinfer doctor"),
        ("--time-limit 5", "aioinfer tune"),
        ("tune --time-limit 0", "positive number"),
        ("--disable-prefix-cahcing", "Did you mean --disable-prefix-caching?"),
        ("--tokenizer-mode kimi_audio", "--tokenizer-mode must be one of"),
        ("-dp 4 -dpl 3 -dpa head", "must divide --data-parallel-size"),
        ("-dp 4 -dpl 0 -dpa head", "must divide --data-parallel-size"),
        ("-dp 4 -dpl 2", "needs --data-parallel-address"),
        ("-dp 4 -dpl 2 -dpa head --nnodes 4", "--nnodes is 4"),
        ("--reasoning-config.reasoning_end_str x", "--reasoning-config cannot be used"),
        ("--quantization-config.moe mxfp4", "--quantization-config cannot be used"),
        (
            """--additional-config '{"decode_backend": "auto", "other": 1}'""",
            "written for vLLM",
        ),
        ("--lora-modules /a", "needs a name and a path"),
        ("--lora-modules a=", "needs a name and a path"),
        ("""--lora-modules '{"name": "a"}'""", "missing required field `path`"),
        ("--lora-modules {name:a}", "double quotes inside"),
        ("a/b --lora-modules x=/1 x=/2", "two adapters named 'x'"),
        ("a/b --served-model-name x --lora-modules x=/1", "the model's own name"),
        ("--enable-lora --lora-root /a", "Add --allow-runtime-lora"),
        ("--enable-lora --lora-state /a", "Add --allow-runtime-lora"),
        ("--allow-runtime-lora --lora-root ''", "--lora-root is empty"),
        ("--lora-target-modules q_proj", "applied whole"),
        ("-q bitsandbytes", "--quantization must be one of"),
        ("--kv-cache-dtype nvfp4", "--kv-cache-dtype must be one of"),
        ("--data-parallel-rank 2", "use a router. Only 0 is accepted."),
        ("--task transcription", "--task must be one of auto, generate, embed"),
        ("--task embed --runner generate", "contradict"),
        ("--pooler-config.pooling_type ALL", "must be LAST, MEAN or CLS"),
        ("--pooler-config.normalise true", "no key 'normalise'"),
        ("--pooler-config.normalize 1", "true or false"),
        ("--pooler-config.dimensions 256", "each request gives its own"),
        ("--speculative-config.method eagle", "speculative"),
        ("--tool-call-parser jamba", "--tool-call-parser must be one of"),
        ("--reasoning-parser nonesuch", "--reasoning-parser must be one of"),
        ("--logits-processors a.B", "written for vLLM"),
        ("--structured-outputs-config.reasoning_parser nonesuch", "deepseek_r1"),
        ("--structured-outputs-config.enable_in_reasoning true", "after the think block"),
        ("--structured-outputs-config.backed xgrammar", "no key 'backed'"),
    ],
)
def test_refusals(line, message):
    assert message in refusal(line)


def test_every_problem_is_told_at_once_with_its_own_reason():
    message = refusal(
        """a/b --data-parallel-rank 2
        --kv-transfer-config '{"kv_connector": "NixlConnector"}' --no-such x -y
        --nor-this -q bitsandbytes --enable-prompt-embeds --speculative-config.method eagle"""
    )
    for words in (
        "use a router. Only 0 is accepted.",
        "--kv-transfer-config cannot be used: no cache is sent",
        "There is no flag --no-such.",
        "There is no flag --nor-this.",
        "--quantization must be one of",
        "prompts are text or token ids",
        "--speculative-config",
    ):
        assert words in message
    assert message.count("Only") == 1 and "Two models" not in message


def test_vllms_other_commands_are_not_taken_for_models():
    assert "no `aioinfer chat`" in refusal("chat --quick hello")
    assert parse("serve chat").config.model == "chat"


def test_a_missing_feature_is_a_warning_unless_it_is_off():
    line = "a/b --calculate-kv-scales --cpu-offload-gb 8 --profiler-config.profiler torch"
    invocation = parse(line)
    assert [each.split()[0] for each in invocation.warnings] == re.findall(r"--[-a-z]+", line)
    assert invocation.notices == []
    line += """ --no-calculate-kv-scales --cpu-offload-gb 0.0 """
    assert [each.split()[0] for each in parse(line).warnings] == ["--profiler-config"]


def test_every_enable_has_a_disable_on_the_command_line_and_in_a_file(tmp_path):
    def outcome(line):
        try:
            return parse(line)
        except ConfigError as error:
            return str(error).rpartition("line 1: ")[2]

    switches = [*all_options(), *vllm_flags.foreign_flags()]
    names = [each.name for each in switches if each.arity == "switch"]
    pairs = [(name, f"dis{name[2:]}") for name in names if name.startswith("enable-")]
    pairs += [(name, f"en{name[3:]}") for name in names if name.startswith("disable-")]
    assert len(pairs) > 50
    for name, opposite in pairs:
        off = outcome(f"--no-{name}")
        assert outcome(f"--{name} --{opposite}") == off
        for value, meant in ("true", off), ("false", outcome(f"--{name}")):
            (file := tmp_path / "flags.yaml").write_text(f"{opposite}: {value}")
            assert outcome(f"--config {file}") == meant


def test_a_backend_or_a_key_that_has_no_effect_gets_a_notice():
    line = "a/b -ac.backend FLASHINFER --additional-config.decode_backend x"
    [key, backend] = parse(line).notices
    assert "--additional-config.decode_backend" in key and "FLASHINFER has no effect" in backend


def test_tune_takes_a_time_limit():
    assert parse("tune a/b --time-limit 1.5").time_limit == 1.5
    assert parse("tune a/b").command == "tune"


def test_mistrals_flags_start_from_the_usual_files():
    invocation = parse("a/b --load-format mistral --config_format mistral --tokenizer-mode mistral")
    assert invocation.config == Config(
        model="a/b", load_format="safetensors", tokenizer_mode="mistral"
    )
    [notice] = invocation.notices
    assert "--load-format, --config-format, --tokenizer-mode" in notice


@pytest.mark.parametrize(
    "key", ["-abc_def", "\u2013a\u2014b", "-5", "a=b", "[1]", "None", "32k", "a\u2019", "0012"]
)
def test_a_key_is_never_respelt(key):
    assert parse(["a/b", "--api-key", key, "--port", "1"]).config.api_key == (key,)
    assert parse([f"--api_key={key}"]).config.api_key == (key,)
    assert parse("", VLLM_API_KEY=f"{key}\n").config.api_key == (key,)


def test_where_keys_come_from(tmp_path):
    both = {"AIOINFER_API_KEY": "ours", "VLLM_API_KEY": "theirs"}
    assert parse("a/b --api-key a b", **both).config.api_key == ("a", "b")
    assert parse("", **both).config.api_key == ("ours",)
    assert parse(f"--api-key a {tmp_path}").config == Config(model=str(tmp_path), api_key=("a",))
    assert "VLLM_API_KEY is empty" in refusal("", VLLM_API_KEY="")
    for line in ("--api-key ''", "--api-key=", "--api-key ' '", "a/b --api-key a ''"):
        assert "--api-key is empty" in refusal(line)
    assert "needs a value" in refusal("--api-key --port 1")


@pytest.mark.parametrize(
    "line",
    [
        "--api-key a s3cret/x",
        "a/b --api-key=a s3cret",
        "a/b --api-key a -s3cret",
        "--api-key --s3cret",
        "--api-keys3cret",
        "--apikey=s3cret",
        "--apikey s3cret",
        "--apikey --s3cret",
        "--api-key 's3cret\nx'",
        "--api-key s3cret\udcff",
        "--hf-token s3cret",
    ],
)
def test_no_error_shows_a_key(line):
    assert "s3cret" not in refusal(line)


@pytest.mark.parametrize(
    "line",
    [
        "a/b --lora-modules sql=/x=1 law=acme/law",
        "--lora-modules sql=/x=1 law=acme/law a/b",
        """a/b --lora-modules sql=/x=1 '{"name":"law","path":"acme/law","base_model_name":"b"}'""",
        """a/b --lora-modules '["sql=/x=1", {"name": "law", "path": "acme/law"}]'""",
        "a/b --lora-modules sql=/x=1 "
        "'{\u201cname\u201d: \u201claw\u201d, \u201cpath\u201d: \u201cacme/law\u201d}'",
    ],
)
def test_adapters(line):
    config = parse(line).config
    assert (config.model, config.adapter_sources) == ("a/b", {"sql": "/x=1", "law": "acme/law"})


@pytest.mark.parametrize(
    ("line", "value", "allowed"),
    [
        ("--enable-lora", "True", True),
        ("--lora-modules a=/b --lora-root /", "1", True),
        ("--enable-lora", "0", False),
        ("--enable-lora --no-allow-runtime-lora", "1", False),
        ("--allow-runtime-lora", "0", True),
        ("", "1", False),
    ],
)
def test_the_variable_allows_loading_only_where_adapters_are_on(line, value, allowed):
    assert parse(line, VLLM_ALLOW_RUNTIME_LORA_UPDATING=value).config.allow_runtime_lora is allowed


NAMES = [*(each.name for each in all_options()), *vllm_flags.ALIASES, "hf-overrides.a.b+", "no-x"]
NAMES += ["task"]
VALUES = ["1", "-1", "1e99", "9" * 25, "2T", "[]", '{"a":1e400}', '{"a":"\\ud800"}', "\udc80", ""]


@fuzz(400)
@given(st.sampled_from(NAMES), st.lists(st.sampled_from(VALUES) | st.text(max_size=6), max_size=2))
def test_what_is_accepted_reaches_the_other_ranks(name, words):
    try:
        config = parse([f"--{name}", *words]).config
    except ConfigError:
        return
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(config), type=Config) == config


def test_no_name_has_two_meanings():
    names = [flag.name for flag in vllm_flags.foreign_flags()]
    names += [*vllm_flags.ALIASES, *(option.name for option in all_options())]
    assert {name for name in names if names.count(name) > 1} == set()
    assert set(vllm_flags.SHORTS.values()) <= set(names)


def test_help_is_whole_and_light():
    command = [sys.executable, "-X", "importtime", "-m", "aioinfer", "serve"]
    result = subprocess.run([*command, "--help"], capture_output=True, text=True, check=True)
    assert all(option.name in result.stdout for option in all_options())
    assert "--step-timeout SECONDS" in result.stdout
    assert not re.search(r"\| +(torch|numpy|aiohttp|yaml|huggingface_hub|psutil)\n", result.stderr)
    result = subprocess.run([*command, "--version"], capture_output=True, text=True, check=True)
    assert result.stdout == f"aioinfer {__version__}\n"


def test_the_page_of_flags_is_current():
    assert (ROOT / "docs/flags.md").read_text() == usage.markdown(), f"Run: {usage.REGENERATE}"


def test_vllms_older_flags_for_speculation():
    line = "--speculative-model [ngram] --num-speculative-tokens 4 --ngram-prompt-lookup-max 2"
    how = speculation_limits(parse(line).config.speculative_config, on_gpu=True)
    assert (how.tokens, how.min_match) == (4, 2)
    assert "num_speculative_tokens" in refusal("--spec-method ngram --spec-tokens 0")
