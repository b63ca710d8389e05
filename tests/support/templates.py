"""These chat templates were written for the tests. Each has quirks that real templates have.

Where a template has `{% generation %}`, the judge also compares the targets with that block. The
encoder never reads it.
"""

TURNS = "{% for m in messages %}"
TOOLS = (
    "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }}\n{% endfor %}"
)

QUIRKY = {
    # This keeps only the reasoning after the last real question, and its prompt opens a thought.
    "reasoning": TOOLS + "{% set last = namespace(at=0) %}" + TURNS + "{% if m.role == 'user' and "
    "not m.content.startswith('<tool_response>') %}{% set last.at = loop.index0 %}{% endif %}"
    "{% endfor %}" + TURNS + "<|open|>{{ m.role }}\n"
    "{% set parts = (m.content if m.content is string else '').split('</think>') %}"
    "{% if m.role == 'assistant' and loop.index0 > last.at %}<think>\n"
    "{{ m.reasoning_content or parts[:-1] | join | replace('<think>', '') | trim }}</think>"
    "{% endif %}{{ parts[-1] if m.role == 'assistant' else parts | join('</think>') }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|shut|>\n{% endfor %}{% if add_generation_prompt %}<|open|>assistant\n<think>\n"
    "{{ '</think>' if enable_thinking is false }}{% endif %}",
    # This has three end tokens, renders only a turn's first call, and repeats that call's name.
    "channels": "{{ strftime_now('%Y-%m-%d') }}"
    + TOOLS
    + "{% set seen = namespace() %}"
    + TURNS
    + "{% if m.role == 'tool' %}<|from|>{{ seen.name }}<|say|>{{ m.content | tojson }}<|over|>"
    "{% elif m.role != 'assistant' %}<|from|>{{ m.role }}<|say|>{{ m.content + '<|over|>' }}"
    "{% else %}{% set is_last = loop.last and not add_generation_prompt %}"
    "<|from|>model{% generation %}{% if is_last and m.thinking %}"
    "<|muse|>{{ m.thinking }}<|over|><|from|>model{% endif %}"
    "{% if m.tool_calls %}{% set seen.name = m.tool_calls[0].function.name %}"
    " for {{ seen.name }}<|say|>{{ m.tool_calls[0].function.arguments | tojson }}<|run|>"
    "{% else %}<|say|>{{ m.content + ('<|done|>' if is_last else '<|over|>') }}{% endif %}"
    "{% endgeneration %}{% endif %}{% endfor %}{{ '<|from|>model' if add_generation_prompt }}",
    # This takes arguments and results only as text, hoists system turns, and names speakers.
    "textual": "{{ bos_token }}"
    + TURNS
    + "{{ m.content + '\n' if m.role == 'system' }}{% endfor %}"
    "{% for d in documents or [] %}{{ d.text }}{% endfor %}"
    + TURNS
    + "{% if m.role == 'user' %}<|ask|>{{ m.name ~ ': ' if m.name }}{{ m.content + '' }}"
    "{% elif m.role == 'tool' %}<|got|>{{ m.content + '' }}{% elif m.role == 'assistant' %}"
    "<|bot|>{% generation %}{{ m.content + '' }}{% for c in m.tool_calls or [] %}"
    "<|use|>{{ c.function.name + ' ' + c.function.arguments }}<|used|>{% endfor %}{{ eos_token }}"
    "{% endgeneration %}{% endif %}{% endfor %}{{ '<|bot|>' if add_generation_prompt }}",
    # This puts results inside the caller's turn, and the text beside a call after those results.
    "inline": TURNS + "{% if m.role != 'tool' %}{% set at = loop.index0 %}"
    "{% if loop.first or messages[at - 1].role != 'tool' %}<|turn>{{ m.role }}\n{% endif %}"
    "{% for c in m.tool_calls or [] %}<|use>{{ c.function | tojson }}<use|>{% endfor %}"
    "{% for c in m.tool_calls or [] %}{% for r in messages if r.tool_call_id == c.id %}"
    "<|got>{{ c.function.name }} {{ r.content | tojson }}<got|>{% endfor %}{% endfor %}"
    "{% if m.content is string %}{{ m.content | trim }}"
    "{% else %}{% for p in m.content %}{{ p.text | trim }}{% endfor %}{% endif %}"
    "{% if m.tool_calls and loop.last %}<|got>{% elif m.content or not m.tool_calls %}<turn|>\n"
    "{% endif %}{% endif %}{% endfor %}"
    "{{ '<|turn>assistant\n' if add_generation_prompt and messages[-1].role != 'tool' }}",
    # This raises, takes only parts, has no generation prompt, and ends the whole text with EOS.
    "strict": TURNS + "{% if m.role == 'tool' or (m.role == 'system' and not loop.first) %}"
    "{{ raise_exception('no such role') }}{% endif %}"
    "{% set text %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endset %}"
    "{% if m.role == 'assistant' %}{% generation %}{{ text }}<|stop|>{% endgeneration %}"
    "{% else %}[QUERY]{{ text }}[/QUERY]{% endif %}{{ '\n' }}{% endfor %}"
    "{{ eos_token if not add_generation_prompt }}",
}
QUIRKY["named"] = {
    "default": TURNS + "<|{{ m.role }}|>{{ m.content + '<|end|>' }}{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}{# <|user|> <|system|> #}",
    "tool_use": QUIRKY["channels"],
}
