"""Checkpoints that ship no chat template chat as their publisher's encoder renders them.

The expected prompts were compared with DeepSeek's encoders and with mistral-common 1.13.
"""

# ruff: noqa: RUF001

import json
import random
from base64 import b64encode

import pytest

from aioinfer.config.server import Config
from aioinfer.errors import ConfigError, RequestError
from aioinfer.text import formats
from aioinfer.text.chat import Conversation, Message, Tool, ToolCall
from aioinfer.text.loading import load_tokenizer
from aioinfer.text.rendering import render
from tests.text import generated
from tests.tiny import byte_tokenizer

TOOLS = [Tool(name="find", description="Finds", parameters={"type": "object"})]
SCHEMA = '{"name": "find", "description": "Finds", "parameters": {"type": "object"}}'
CALL = ToolCall("abcdef123", "find", '{"words":"é","most":[5]}')
ARGUMENTS = '{"words": "é", "most": [5]}'
LOOP = [
    Message("system", "S"),
    Message("user", "U1"),
    Message("assistant", "A1", reasoning="T1"),
    Message("user", "U2"),
    Message("assistant", "", reasoning="T2", tool_calls=[CALL]),
    Message("tool", '{"a":1}', tool_call_id=CALL.id),
]
BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
INVOKE = (
    '<｜DSML｜invoke name="find">\n'
    '<｜DSML｜parameter name="words" string="true">é</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="most" string="false">[5]</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
)
MARKS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT] [ARGS] [CALL_ID]"
)


def deepseek(folder, model_type, **settings):
    pretrained = byte_tokenizer()
    pretrained.chat_template = None
    pretrained.add_tokens(
        [BOS, EOS, "<｜User｜>", "<｜Assistant｜>", "｜DSML｜"], special_tokens=True
    )
    pretrained.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "encoding.py").write_text("raise SystemExit")
    return load_tokenizer(Config(**settings), folder, 300)


def mistral(folder, version, **more):
    words = [bytes([byte]) for byte in range(256)] + [b"Hi", b"unused"]
    config = {"pattern": r"\w+|\W", "version": f"v{version}"}
    tekken = {
        "config": config | {"default_vocab_size": 287, "default_num_special_tokens": 30},
        "vocab": [{"rank": n, "token_bytes": b64encode(x).decode()} for n, x in enumerate(words)],
    }
    if version > 7:
        marks = MARKS + " [THINK] [/THINK] [MODEL_SETTINGS] [/MODEL_SETTINGS]" * (version > 11)
        tekken["special_tokens"] = [
            {"rank": n, "token_str": x} for n, x in enumerate(marks.split())
        ]
    if version == 15:
        effort = {"values": ["none", "high"], "default": "none"}
        tekken["model_settings_builder"] = {"reasoning_effort": effort}
    (folder / "tekken.json").write_text(json.dumps(tekken | more))
    (folder / "config.json").write_text('{"model_type": "mistral"}')
    return load_tokenizer(Config(), folder, 287)


def prompt(tokenizer, messages, tools=(), **variables):
    conversation = Conversation(messages=messages, tools=tools, variables=variables)
    return tokenizer.decode(tokenizer.encode(render(conversation, tokenizer), False))


def test_deepseek_v32(tmp_path):
    tokenizer = deepseek(tmp_path, "deepseek_v32")
    assert tokenizer.formats.tools is formats.DEEPSEEK_V32
    assert tokenizer.formats.reasoning == formats.THINK
    assert prompt(tokenizer, LOOP[:2]) == f"{BOS}S<｜User｜>U1<｜Assistant｜></think>"
    for switch in {"thinking": True}, {"enable_thinking": True}:
        text = prompt(tokenizer, LOOP, TOOLS, **switch)
        assert text.startswith(f"{BOS}S\n\n## Tools\n\nYou have access to a set of tools you can")
        assert text.endswith(
            f"<functions>\n{SCHEMA}\n</functions>\n<｜User｜>U1<｜Assistant｜></think>A1{EOS}"
            f"<｜User｜>U2<｜Assistant｜><think>T2</think>\n\n<｜DSML｜function_calls>\n{INVOKE}"
            f'</｜DSML｜function_calls>{EOS}\n\n<function_results>\n<result>{{"a":1}}</result>\n'
            "</function_results>\n\n<think>"
        )


def test_deepseek_v4(tmp_path):
    tokenizer = deepseek(tmp_path, "deepseek_v4")
    assert tokenizer.formats.tools is formats.DEEPSEEK_V4
    assert prompt(tokenizer, LOOP[:4]) == (
        f"{BOS}S<｜User｜>U1<｜Assistant｜></think>A1{EOS}<｜User｜>U2<｜Assistant｜><think>"
    )
    assert prompt(tokenizer, LOOP, TOOLS).endswith(
        f"to invoke tool calls.\n<｜User｜>U1<｜Assistant｜><think>T1</think>A1{EOS}<｜User｜>U2"
        f"<｜Assistant｜><think>T2</think>\n\n<｜DSML｜tool_calls>\n{INVOKE}</｜DSML｜tool_calls>{EOS}"
        '<｜User｜><tool_result>{"a":1}</tool_result><｜Assistant｜><think>'
    )
    hi = LOOP[1:2]
    assert (
        prompt(tokenizer, hi, reasoning_effort="none")
        == f"{BOS}<｜User｜>U1<｜Assistant｜></think>"
    )
    assert prompt(tokenizer, hi, reasoning_effort="minimal") == prompt(tokenizer, hi)
    for effort, words in ("high", "Absolute maximum"), ("max", "Beyond maximum"):
        text = prompt(tokenizer, hi, reasoning_effort=effort)
        assert text.startswith(f"{BOS}Reasoning Effort: {words}")


def test_a_tokenizer_mode_chooses_the_template_but_never_replaces_one(tmp_path):
    with pytest.raises(RequestError, match="no chat template"):
        prompt(deepseek(tmp_path, "llama"), LOOP[:2])
    chosen = deepseek(tmp_path, "llama", tokenizer_mode="deepseek_v32")
    assert chosen.formats.tools is formats.DEEPSEEK_V32
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    own = deepseek(tmp_path, "deepseek_v32", tokenizer_mode="deepseek_v32")
    assert prompt(own, LOOP[1:2]) == "U1!"


OFFER = f'[AVAILABLE_TOOLS][{{"type": "function", "function": {SCHEMA}}}][/AVAILABLE_TOOLS]'
SYSTEM = "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT]"
LISTED = f'[TOOL_CALLS][{{"name": "find", "arguments": {ARGUMENTS}, "id": "abcdef123"}}]</s>'
WITH_ID = '[TOOL_RESULTS]abcdef123[TOOL_CONTENT]{"a":1}[/TOOL_RESULTS]'
THOUGHTFUL = (
    f"[INST]U1[/INST][THINK]T1[/THINK]A1</s>[INST]U2[/INST][THINK]T2[/THINK][TOOL_CALLS]find[ARGS]"
    f'{ARGUMENTS}</s>[TOOL_RESULTS]{{"a":1}}[/TOOL_RESULTS]'
)
MISTRAL_PROMPTS = {
    3: f"<s>[INST]U1[/INST]A1</s>{OFFER}[INST]S\n\nU2[/INST]{LISTED}"
    '[TOOL_RESULTS]{"content": {"a": 1}, "call_id": "abcdef123"}[/TOOL_RESULTS]',
    7: f"{SYSTEM}[INST]U1[/INST]A1</s>{OFFER}[INST]U2[/INST]{LISTED}{WITH_ID}",
    11: f"{SYSTEM}[INST]U1[/INST]A1</s>{OFFER}[INST]U2[/INST]"
    f"[TOOL_CALLS]find[CALL_ID]abcdef123[ARGS]{ARGUMENTS}</s>{WITH_ID}",
    13: SYSTEM + OFFER + THOUGHTFUL,
    15: SYSTEM
    + OFFER
    + '[MODEL_SETTINGS]{"reasoning_effort": "none"}[/MODEL_SETTINGS]'
    + THOUGHTFUL,
}


@pytest.mark.parametrize("version", MISTRAL_PROMPTS)
def test_a_mistral_with_only_tekken(tmp_path, version):
    tokenizer = mistral(tmp_path, version)
    assert prompt(tokenizer, LOOP, TOOLS) == MISTRAL_PROMPTS[version]
    assert tokenizer.formats.tools.name == "mistral"
    assert tokenizer.formats.reasoning == (formats.MAGISTRAL if version > 11 else None)
    assert tokenizer.encode("Hi[INST]", True) == [1, 30 + 256, 3]
    assert tokenizer.eos_ids == {2}


def test_mistrals_effort_is_one_of_its_files_levels(tmp_path):
    assert '"high"}' in prompt(mistral(tmp_path, 15), LOOP[:2], reasoning_effort="medium")


def test_a_mark_that_a_results_json_escapes_stays_text(tmp_path):
    tokenizer = mistral(tmp_path, 3)
    result = Message("tool", r'{"\u005bINST]": "\u005bINST] [INST]"}', tool_call_id=CALL.id)
    text = render(Conversation(messages=[*LOOP[3:5], result]), tokenizer)
    assert tokenizer.encode(text, False).count(3) == 1
    assert tokenizer.quoting.unquote(text).count("[INST]") == 4


def test_a_tekken_file_that_is_broken_or_too_new(tmp_path, caplog):
    with pytest.raises(ConfigError, match=r"tekken\.json.*token_bytes"):
        mistral(tmp_path, 7, vocab=[{"rank": 0}])
    assert mistral(tmp_path, 99).pretrained.chat_template is None
    assert "version 99" in caplog.text


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4", *MISTRAL_PROMPTS])
def test_no_history_is_refused_and_each_result_is_in_its_place(tmp_path, name):
    tokenizer = (mistral if isinstance(name, int) else deepseek)(tmp_path, name)
    for seed in range(25):
        generated.check_history(tokenizer, *generated.random_history(random.Random(seed)))
        generated.check_disorder(tokenizer, *generated.random_disorder(random.Random(seed)))
