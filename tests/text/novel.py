"""Chat templates in formats that have no written description, and replies as they write them."""

import json
import re
from functools import cache

from aioinfer.text.chat import Conversation, Message, ToolCall
from aioinfer.text.rendering import render
from tests.text.templates import tokenizer_for

# Every part of a reply is an element whose tags are three tokens, and arguments have a type.
NESTED_TOKENS = (
    "{% macro open(x) %}<|in|>{{ x }}<|go|>{% endmacro %}"
    "{% macro close(x) %}<|out|>{{ x }}<|go|>{% endmacro %}{% set on = thinking is not false %}"
    "{{ tools | tojson if tools }}{% for m in messages %}{{ open('turn role=' ~ m.role) }}"
    "{% if m.role == 'assistant' %}"
    "{{ open('muse') ~ m.reasoning_content ~ close('muse') if on }}"
    "{{ open('say') ~ m.content ~ close('say') }}{% for c in m.tool_calls %}"
    "{{ open('acts') if loop.first }}"
    """{{ open('act to="%s" n="%d"' % (c.function.name, loop.index)) }}"""
    "{% for k, v in c.function.arguments | items %}"
    "{% set type = 'string' if v is string else 'boolean' if v is boolean else 'null' if v is none"
    " else 'number' if v is number else 'object' if v is mapping else 'array' %}"
    """{{ open('arg key="%s" type="%s"' % (k, type)) }}{{ v if v is string else v | tojson }}"""
    "{{ close('arg') }}{% endfor %}{{ close('act') }}{{ close('acts') if loop.last }}{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}{{ close('turn') }}</s>{% endfor %}"
    "{{ open('turn role=assistant') ~ open('muse' if on else 'say') if add_generation_prompt }}"
)
# A thought, a text and a call are each a message, and the prompt has the first one's header.
MESSAGES = (
    "{{ tools | tojson if tools }}{% for m in messages %}{% set from = '<|' ~ m.role ~ '|>' %}"
    "{{ from ~ '<|muse|>' ~ m.reasoning_content ~ '<|over|>' if m.reasoning_content }}"
    "{{ from ~ '<|say|>' ~ m.content ~ '<|over|>' if m.content or not m.tool_calls }}"
    "{% for c in m.tool_calls %}{{ from ~ c.function.name }}<|act|>"
    """{"name":"{{ c.function.name }}","args":"""
    "{{ c.function.arguments | tojson(sort_keys=true, separators=(',', ':')) }}}<|over|>"
    "{% endfor %}{{ '</s>' if m.role == 'assistant' }}{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}"
)
MESSAGES_WITHOUT_HEADER = MESSAGES.replace("{{ '<|assistant|>' if add_generation_prompt }}", "")
# Each message names its recipient, and the last one ends with the turn.
RECIPIENTS = (
    "{{ tools | tojson if tools }}{% for m in messages %}{% set from = '<|from|>' ~ m.role %}"
    "{{ from ~ ' to=self<|go|>' ~ m.reasoning_content ~ '<|over|>' if m.reasoning_content }}"
    "{{ from ~ ' to=user<|go|>' ~ m.content if m.content or not m.tool_calls }}"
    "{% for c in m.tool_calls %}{{ '<|over|>' if m.content or not loop.first }}"
    "{{ from }} to={{ c.function.name }}<|go|><act {{ c.function.name }}>"
    "{{ c.function.arguments | tojson }}</act>{% endfor %}</s>{% endfor %}"
    "{{ '<|from|>assistant' if add_generation_prompt }}"
)


def chat_ml(calls, thought="", prompt="", text="{{ m.content }}"):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role + '\n' }}"
        "{% if m.role == 'assistant' %}" + thought + text + "{% for c in m.tool_calls %}"
        "{% set f = c.function %}" + calls + "{% endfor %}{% else %}{{ m.content }}{% endif %}"
        "</s>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n"
        + prompt
        + "{% endif %}"
    )


def arguments(text, between=""):
    comma = f"{{{{ '{between}' if not loop.last }}}}"
    return f"{{% for k, v in f.arguments | items %}}{text}{comma}{{% endfor %}}"


VALUE = "{{ v if v is string else v | tojson }}"
PREFIX = "]<]novel[>["
# Arguments are nested elements, and a reply without a thought starts with the thought's closer.
ELEMENTS = (
    "{% macro xml(v) %}{% if v is mapping %}{% for k, x in v | items %}@<{{ k }}>{{ xml(x) }}"
    "@</{{ k }}>{% endfor %}{% elif v is string %}{{ v }}{% elif v is iterable %}{% for x in v %}"
    "@<item>{{ xml(x) }}@</item>{% endfor %}{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    + chat_ml(
        "{{ '@<acts>\n' if loop.first }}@<act to=\"{{ f.name }}\">{{ xml(f.arguments) }}@</act>\n"
        "{{ '@</acts>' if loop.last }}",
        "{{ '<muse>' ~ m.reasoning_content if m.reasoning_content }}</muse>",
    )
).replace("@", PREFIX)
# The prompt opens another thought for each level of effort.
LEVELS = chat_ml(
    "{{ '<x|acts>' if loop.first }}\n<x|act>{{ f.name }}\n"
    + arguments(f"<x|key>{{{{ k }}}}</x|key>\n<x|value>{VALUE}</x|value>\n")
    + "</x|act>{{ '\n</x|acts>' if loop.last }}",
    "<x|muse>\n{{ m.reasoning_content }}</x|muse>",
    "<x|muse{{ {'high': '', 'low': '_fast'}[reasoning_effort or 'high'] + '' }}>\n",
)
TEMPLATES = {
    "nested tokens": NESTED_TOKENS,
    "messages": MESSAGES,
    "messages without header": MESSAGES_WITHOUT_HEADER,
    "recipients": RECIPIENTS,
    "elements": ELEMENTS,
    "levels": LEVELS,
    "plain elements": chat_ml(
        "<act {{ f.name }}>\n" + arguments(f"<{{{{ k }}}}>{VALUE}</{{{{ k }}}}>\n") + "</act>"
    ),
    "numbered objects": chat_ml(
        "{{ '<|acts|>[\n' if loop.first }}"
        '  {"n": "{{ loop.index0 }}", "tool": "{{ f.name }}", "with": {{ f.arguments | tojson }}}'
        "{{ '\n]<|/acts|>' if loop.last else ',\n' }}",
        "{{ '<|muse|>' ~ m.reasoning_content ~ '<|/muse|>' if m.reasoning_content }}",
        text="{{ '<|say|>' ~ m.content ~ '<|/say|>' if m.content }}",
    ),
    "names as keys": chat_ml(
        "{{ '<|acts|>[' if loop.first else ', ' }}"
        """{"{{ f.name }}": {{ f.arguments | tojson }}}{{ ']<|/acts|>' if loop.last }}"""
    ),
    "arguments first": chat_ml("<|act|>{{ f | tojson(sort_keys=true, indent=2) }}<|/act|>"),
    "fenced": chat_ml(
        "\n```act\n{{ f.name }}(" + arguments("{{ k }}={{ v | tojson }}", ", ") + ")\n```"
    ),
    "quoted values": chat_ml(
        "<act>{{ f.name }}" + arguments("<key>{{ k }}</key><is>{{ v | tojson }}</is>") + "</act>"
    ),
}
_TOKEN = re.compile(rf"<\|/?\w+\|>|{re.escape(PREFIX)}|</?(?:x\|\w+|muse|acts(?=>'))>")
_BUILT_TOKENS = ["<|assistant|>", "<x|muse_fast>", "</x|muse_fast>"]


@cache
def tokenizer_of(name, has_tokens=True):
    marks = sorted({*_TOKEN.findall(TEMPLATES[name]), *_BUILT_TOKENS})
    return tokenizer_for(TEMPLATES[name], marks if has_tokens else ())


def exchange(tokenizer, tools, thought="", text="", calls=(), eos="</s>", **variables):
    """The prompt, and the reply's tokens as the template writes them, each as its text."""
    past = [ToolCall(f"call{n:05}", name, json.dumps(x)) for n, (name, x) in enumerate(calls)]
    turns = [Message("user", "Hi"), Message("assistant", text, reasoning=thought, tool_calls=past)]
    options = {"tools": tools, "variables": variables}
    prompt = render(Conversation(messages=turns[:1], **options), tokenizer)
    whole = render(Conversation(messages=turns, add_generation_prompt=False, **options), tokenizer)
    assert whole.startswith(prompt)
    tokens = tokenizer.encode(whole.removeprefix(prompt).partition(eos)[0], False)
    return prompt, [tokenizer.decode([token]) for token in tokens]
