"""Small chat templates with the habits of each family's own."""

from aioinfer.config import Config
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
    "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>{% endfor %}"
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


def tokenizer_for(template, special=(), **settings):
    pretrained = byte_tokenizer()
    pretrained.chat_template = template
    pretrained.add_tokens(list(special), special_tokens=True)
    return Tokenizer(pretrained, False, *detect(pretrained, Config(**settings)))
