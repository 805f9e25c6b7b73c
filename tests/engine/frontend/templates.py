"""Small chat templates, each with the limits of a published one, and the published ones' paths."""

import pytest

from tests.support import SHARED

_TOOLS = "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"

# As Qwen3.6's: one system message, arguments as tags, and reasoning only since the last user.
TAGGED = _TOOLS + (
    "{% set ns = namespace(user=-1) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.user = loop.index0 %}{% endif %}"
    "{% endfor %}"
    "{% for m in messages %}"
    "{{ raise_exception('bad role') if m.role not in ('user', 'assistant', 'tool', 'system') }}"
    "{{ raise_exception('late system') if m.role == 'system' and not loop.first }}"
    "<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.index0 > ns.user %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content }}"
    "{% for c in m.tool_calls %}<call {{ c.function.name }}"
    "{% for key, value in c.function.arguments | items %} {{ key }}={{ value }}{% endfor %}>"
    "{% endfor %}<|im_end|>"
    "{% endfor %}"
)

# As gpt-oss's: tools as signatures, the first system message and the first call of a turn alone.
SIGNATURES = (
    "{% macro type(s) %}"
    "{% if s.type == 'object' and s.properties %}"
    "({% for name, p in s.properties.items() %}{{ name }}: {{ type(p) }}; {% endfor %})"
    "{% elif s.type is string %}{{ s.type }}{% else %}any{% endif %}"
    "{% if s.enum and s.default is defined %}{{ ' = ' + s.default }}{% endif %}"
    "{% endmacro %}"
    "{% if messages[0].role in ('system', 'developer') %}"
    "rules: {{ messages[0].content }}|{% endif %}"
    "{% for t in tools or [] %}"
    "{{ '// ' + t.function.description }}|{{ t.function.name }}{{ type(t.function.parameters) }}|"
    "{% endfor %}"
    "{% set ns = namespace(name=none) %}"
    "{% for m in messages %}"
    "{% if m.tool_calls %}"
    "{{ raise_exception('text and thinking') if m.content and m.thinking }}"
    "{% set answers = messages[loop.index:] | selectattr('role', 'eq', 'assistant')"
    " | rejectattr('tool_calls') | list %}"
    "{% if not answers and (m.content or m.thinking) %}({{ m.content or m.thinking }})|{% endif %}"
    "{% set f = m.tool_calls[0].function %}{% set ns.name = f.name %}"
    "to {{ f.name }}: {{ f.arguments | tojson }}|"
    "{% elif m.role == 'tool' %}from {{ ns.name }}: {{ m.content }}|"
    "{% elif m.role in ('user', 'assistant') %}{{ m.role }}: {{ m.content }}|"
    "{% endif %}{% endfor %}"
)

# As Kimi's: only its id names a call's function.
NAMED_BY_ID = _TOOLS + (
    "{% for m in messages %}{{ m.role }}{{ ' ' + m.tool_call_id if m.role == 'tool' }}: "
    "{{ m.content }}"
    "{% for c in m.tool_calls %}<{{ c.id }} {{ c.function.arguments | tojson }}>{% endfor %}|"
    "{% endfor %}"
)

# As Mistral's: ids of nine characters, and no user message after a result. As DeepSeek's:
# arguments as text, and system messages moved to the top.
STRICT = _TOOLS + (
    "{% for m in messages if m.role == 'system' %}{{ m.content }}|{% endfor %}"
    "{% for m in messages if m.role != 'system' %}"
    "{{ raise_exception('order') if m.role == 'user' and not loop.first"
    " and loop.previtem.role != 'assistant' }}"
    "{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls %}{{ raise_exception('id') if c.id | length != 9 }}"
    "{{ '<' + c.function.name + c.function.arguments + c.id + '>' }}{% endfor %}"
    "{{ m.tool_call_id }}|{% endfor %}"
)

# As Gemma 2's: nothing but users and the assistant, by turns.
ALTERNATING = (
    "{% for m in messages %}"
    "{{ raise_exception('alternate') if m.role != loop.cycle('user', 'assistant') }}"
    "{{ m.role }}: {{ m.content }}|{% endfor %}"
)

SMALL_TEMPLATES = {
    "tagged": TAGGED,
    "signatures": SIGNATURES,
    "named by id": NAMED_BY_ID,
    "strict": STRICT,
    "alternating": ALTERNATING,
}


def real_templates():
    """The published templates as test parameters, or one that skips if they are absent."""
    paths = sorted(SHARED.glob("templates/*.jinja"))
    absent = pytest.mark.skip("outside test data is absent: templates (set NIBBLE_TEST_DATA)")
    return [pytest.param(path, id=path.stem) for path in paths] or [
        pytest.param(None, marks=absent)
    ]
