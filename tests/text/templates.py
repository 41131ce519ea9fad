"""Small chat templates with the habits of each family's own."""

from aioinfer.config.server import Config
from aioinfer.text.detection import detect
from aioinfer.text.tokenizer import Tokenizer
from tests.tiny import byte_tokenizer

PLAIN = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
GEMMA = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
) + PLAIN
QWEN = (
    "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
    "{% for m in messages %}<|{{ m.role }}|>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>"
    "{% endfor %}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|assistant|>"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    "{% if enable_thinking is true %}<think>\n{% endif %}{% endif %}"
)
CODER = (
    "{% for t in tools or [] %}<about>{{ t.function.description }}</about>{% endfor %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for c in m.tool_calls %}"
    "<tool_call><function={{ c.function.name }}>{% for k, v in c.function.arguments | items %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>{% endfor %}</function></tool_call>{% endfor %}"
    "<|end|>{% endfor %}"
)
LLAMA = (
    "{% if tools is not none %}{{ tools | tojson(indent=4) }}{% endif %}"
    "{% for m in messages %}<|start_header_id|>{{ m.role }}:{% if 'tool_calls' in m %}"
    "{% if m.tool_calls | length != 1 %}{{ raise_exception('one call') }}{% endif %}"
    '{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", "parameters": '
    "{{ f.arguments | tojson }}}{% else %}{{ m.content }}{% endif %}<|eot_id|>{% endfor %}"
)
MISTRAL = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.role == 'system' %}{% if not loop.first %}{{ raise_exception('late') }}{% endif %}"
    "[SYS]{{ m.content }}[/SYS]{% elif m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}[RESULT {{ m.tool_call_id }} {{ m.name }}]{{ m.content }}"
    "{% elif m.tool_calls %}{% if m.content %}{{ raise_exception('both') }}{% endif %}"
    "{% for c in m.tool_calls %}{% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
    "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}"
    "{% endfor %}{% else %}{{ m.content }}{% endif %}{% endfor %}"
)
MAGISTRAL = MISTRAL.replace(
    "{% else %}",
    "{% elif m.content is not string %}{% for b in m.content %}{% if b.type == 'thinking' %}"
    "[THINK]{{ b.thinking }}[/THINK]{% else %}{{ b.text }}{% endif %}{% endfor %}{% else %}",
)

# Gemma 4 follows only `properties` and `items`, skips a property that is named as a keyword, prints
# None, and writes an assistant's text after the results, which ends the turn.
GEMMA_4 = (
    "{% macro fields(schema) %}{% for name, x in (schema.properties or {}) | dictsort"
    " if name not in ('type', 'description', 'required') %}{{ name }}:{ {{- x.description }}"
    "{{ x.enum if x.type == 'string' }}{{ fields(x) if x.type == 'object' }}"
    "{{ fields(x['items']) if x.type == 'array' and x['items'] is mapping }}"
    "{{ x.type | upper }}}{% endfor %}{% endmacro %}"
    "{% macro value(x) %}{{ '<|\"|>' ~ x ~ '<|\"|>' if x is string else x }}{% endmacro %}"
    "{% for t in tools or [] %}<|tool>{{ t.function.name }} {{ t.function.description }}"
    "{{ fields(t.function.parameters) }}<tool|>{% endfor %}{% set ns = namespace(role='') %}"
    "{% for m in messages %}{% if m.role != 'tool' %}{% set at = loop.index %}"
    "{% if not m.role == ns.role == 'assistant' %}<|turn>{{ m.role }}:{% endif %}"
    "{% set ns.role = m.role %}{% set ns.results = false %}{% for c in m.tool_calls %}"
    "<|tool_call>call:{{ c.function.name }}{ {%- for k, v in c.function.arguments | dictsort %}"
    "{{ k }}:{{ value(v) }}{{ ',' if not loop.last }}{% endfor %}}<tool_call|>{% endfor %}"
    "{% for r in messages[at:] if m.tool_calls %}{% if r.role != 'tool' %}{% break %}{% endif %}"
    "{% set ns.results = true %}<|tool_response>{{ m.tool_calls[0].function.name }}:"
    "{{ r.content }}<tool_response|>{% endfor %}{{ m.content }}"
    "{{ '<turn|>' if m.content or not ns.results }}{% endif %}{% endfor %}"
    "{{ '<|turn>assistant:' if add_generation_prompt and not ns.results }}"
)
# gpt-oss gives up on arrays, fails on a default that is no string, writes one call of a turn,
# and refuses its own marks in an assistant's text.
GPT_OSS = (
    "{% macro type(x) %}{% if x.type == 'array' %}any[]{% elif x.oneOf %}"
    "{% for each in x.oneOf %}{{ type(each) }}|{% endfor %}{% elif x.type == 'object' %}"
    "{% for name, each in (x.properties or {}).items() %}{{ name }}:{{ type(each) }},{% endfor %}"
    "{% elif x.type == 'string' %}{{ x.enum or 'string' }}{% else %}any{% endif %}{% endmacro %}"
    "Reasoning: {{ reasoning_effort or 'medium' }} <|channel|>analysis"
    "{% for t in tools or [] %}// {{ t.function.description }} type {{ t.function.name }} ="
    "{% for name, x in (t.function.parameters.properties or {}).items() %}// {{ x.description }}"
    " {{ name }}:{{ type(x) }}{{ ' default: ' + x.default if x.enum and x.default is defined }}"
    "{% endfor %}{% endfor %}{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.role == 'assistant' and '<|channel|>' in m.content %}{{ raise_exception('marks') }}"
    "{% elif m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}<|start|>assistant"
)
# Qwen3-Coder writes a schema's keywords as tags.
KEYWORD_TAGS = CODER.replace(
    "</about>",
    "</about>{{ t.function.name }}{% for key, x in t.function.parameters | items %}"
    "<{{ key }}>{{ x | tojson }}</{{ key }}>{% endfor %}",
)
# Llama 3.1 puts the tools into the first message, whatever its role.
LLAMA_31 = (
    "{% if tools %}{% set at = (messages[0].role == 'system') | int %}"
    "{{ messages[0].content if at }}{{ messages[at].content }}"
    "{% set messages = messages[at + 1 :] %}{% endif %}"
) + LLAMA
# K2-Horizon wants a thought in every answer, and Mistral Large 4 refuses some orders.
FUSSY = (
    "{% if messages | map(attribute='role') | list == ['assistant'] %}{{ raise_exception('') }}"
    "{% endif %}{% for m in messages %}"
    "{% if m.role == 'assistant' and m.reasoning_content is not defined"
    " or m.role == 'tool' and (loop.first or loop.previtem.role in ('user', 'system')) %}"
    "{{ raise_exception('') }}{% endif %}{% endfor %}"
) + QWEN


def tokenizer_for(template, special=(), **settings):
    pretrained = byte_tokenizer()
    pretrained.chat_template = template
    pretrained.add_tokens(list(special), special_tokens=True)
    return Tokenizer(pretrained, False, *detect(pretrained, Config(**settings)))
