"""What the model is asked in a program's run."""

from agency.systems._run import SHORTER

_CONTEXT = """\
Objective: {{ objective }}
Today is {{ today }}.
{% if steps %}

The latest steps:
{{ steps | join("\\n") }}
{% endif %}
{% for name, value in variables.items() %}

{{ name }}: {{ value }}
{% endfor %}

This step: {{ purpose }}
"""

PROMPTS = {
    "write": _CONTEXT
    + """\
{% if prompt %}
{{ prompt }}
{% endif %}

Reply with only {{ wanted }}.""",
    "act": _CONTEXT
    + """\
{% if prompt %}
{{ prompt }}
{% endif %}

Give the arguments for the tool {{ tool }}. {{ description }}""",
    "decide": _CONTEXT
    + """\
{{ prompt }}

Give a short reason, then one of these answers: {{ choices | join(", ") }}.""",
    "shorter": SHORTER,
    "user": """\
You are playing a person who is talking to an assistant. The conversation so far:
{{ chat | join("\\n") }}

Reply to the assistant's last message as that person would, briefly. Invent any detail that you need.""",
    "finish": """\
Objective: {{ objective }}
Today is {{ today }}.

The steps that were taken:
{{ steps | join("\\n") }}

Answer the objective from those steps. If it was not a question, say briefly what was done.\
{% if unfinished %} The steps ran out before the end, so say what is missing.{% endif %}""",
    "judge": """\
An assistant was given this objective: {{ objective }}
Today is {{ today }}.

The steps that it took:
{{ trace }}

Its answer: {{ answer }}

Criticise its work briefly. Then score it from 0 (useless) to 10 (correct and complete).""",
}
