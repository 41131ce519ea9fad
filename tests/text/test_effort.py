"""A request's effort becomes the nearest level that the template has, under its own names."""

from functools import cache

import pytest

from aioinfer.api.conversation import effort_variables
from aioinfer.errors import RequestError
from aioinfer.text.chat import Conversation, Message
from aioinfer.text.effort import LEVELS
from aioinfer.text.rendering import render
from tests.text.templates import PLAIN, QWEN, tokenizer_for

THINKS = "{% if enable_thinking is false %}off{% else %}"
REFUSES = (
    "{% if level not in ('xhigh', 'medium', 'low') %}{{ raise_exception('no such level') }}"
    "{% endif %}{{ level }}"
)
QWEN_38 = THINKS + "{% set level = reasoning_effort or 'xhigh' %}" + REFUSES + "{% endif %}"
KIMI = "{{ 'off' if thinking is false else 'on' }}"
# For each template, what it shows for none, minimal, low, medium, high, xhigh and max.
HEADS = {
    QWEN_38: "off low low medium xhigh xhigh xhigh",
    THINKS + "{{ 'High' if reasoning_effort == 'high' else 'max' | capitalize }}{% endif %}": (
        "off High High High High Max Max"
    ),
    KIMI: "off on on on on on on",
    "{{ reasoning_effort or 'medium' }}": "low low low medium high high high",
    "{{ {'high': 'A', 'max': 'B'}.get(reasoning_effort, 'usual') }}": "usual " * 4 + "A B B",
    "{{ {'none': 0, 'high': 9}[reasoning_effort or 'high'] + 0 }}": "0 9 9 9 9 9 9",
    "{% set level = thinking_effort or 'low' %}" + REFUSES: "low low low medium xhigh xhigh xhigh",
    "{{ {'enabled': 'A', 'disabled': 'B'}.get(thinking_mode, 'C') }}": "B A A A A A A",
    "{{ 'off' if thinking_budget == 0 else 'free' }}": "off" + " free" * 6,
    "{{ 'off' if disable_reasoning else 'on' }}": "off on on on on on on",
}


@cache
def tokenizer_with(head):
    return tokenizer_for(head + PLAIN)


def shown(head, variables, defaults=None):
    conversation = Conversation(messages=[Message("user", "Hi")], variables=variables)
    return render(conversation, tokenizer_with(head), defaults).partition("<|")[0]


@pytest.mark.parametrize(("head", "expected"), HEADS.items(), ids=range(len(HEADS)))
def test_each_effort_gets_the_nearest_level(head, expected):
    assert [shown(head, effort_variables(level)) for level in LEVELS] == expected.split()


def test_a_request_without_an_effort_gets_the_templates_default():
    assert (shown(QWEN_38, {}), shown(KIMI, {})) == ("xhigh", "on")


def test_the_switch_works_alone_and_outranks_an_effort():
    assert shown(KIMI, {"enable_thinking": False}) == "off"
    assert shown(QWEN_38, {"enable_thinking": False, "reasoning_effort": "high"}) == "off"


def test_the_templates_own_name_outranks_an_effort():
    assert shown(KIMI, effort_variables("high") | {"thinking": False}) == "off"


def test_a_request_outranks_the_servers_defaults():
    assert shown(KIMI, effort_variables("high"), {"thinking": False}) == "on"
    assert shown(KIMI, {}, {"enable_thinking": False}) == "off"
    assert shown(QWEN_38, {}, {"reasoning_effort": "minimal"}) == "low"


def test_a_default_effort_that_the_template_lacks_does_not_hide_its_tools():
    defaults = {"reasoning_effort": "high"}
    tokenizer = tokenizer_for(QWEN_38 + QWEN, default_chat_template_kwargs=defaults)
    assert tokenizer.capabilities.writes_calls


def test_a_word_that_is_no_level_is_for_the_template_to_judge():
    with pytest.raises(RequestError, match="no such level"):
        shown(QWEN_38, effort_variables("hihg"))
