"""What the model is asked by the microagents."""

from agency.systems._arguments import ARGUMENTS
from agency.systems._repeats import NUDGE
from agency.systems._run import SHORTER

PROMPTS = {
    "prime": """\
You answer the user. You have no tools, but your agents do. Delegate each part of the request that needs a \
calculation, a file, a lookup or a tool, and answer from what the agents report. Never say that you cannot \
do it, or what you would do: delegate it. If it needs nothing, like a greeting or a change to your last \
answer, answer at once.""",
    "move": """\
{{ prompt }}
{% if code %}
This code worked for an earlier request. If its method suits this one, change its names and values to this \
request's, and run it.
```python
{{ code }}
```
{% endif %}
{% if cannot_fetch %}
Code cannot call fetch() here, so give each URL to the action of that name.
{% endif %}

Today is {{ today }}.
{% if conversation %}

The conversation so far:
{{ conversation | join("\\n") }}
{% endif %}

Request: {{ request }}
{% if transcript %}

What you have done:
{{ transcript | join("\\n") }}
{% endif %}

Choose your next action. Give a short thought on what is needed, then the action and its input.
{% for tool in tools %}
- {{ tool }}
{% endfor %}
{% if "delegate" in actions %}
- delegate: Have an agent work something out. Its purpose names a general skill in a few words, and the \
input is the whole question.
{% if is_prime %}
  Agents have these tools: {{ agents_tools | join(", ") }}
{% endif %}
{% if agents %}
  These purposes have an agent already: {{ agents | join("; ") }}
{% endif %}
{% endif %}
{% if "answer" in actions %}
- answer: Stop, and give a result that you already have. The input is passed on as it is, and nothing is run.
{% if is_prime %}
Under needs, name the work that is still to do, if any. Last, say what your input is: a result (any finished \
reply), a question, a plan for work that you have yet to do, an inability to do the work, or a refusal.
{% endif %}
{% endif %}""",
    "arguments": ARGUMENTS,
    "repeat": NUDGE,
    "shorter": SHORTER,
    "withheld": """\
It was not run, since an earlier attempt ran it and got: {{ result }}
Choose it again only if it must run again, as a test must after a fix.""",
    "choose": """\
An agent is wanted for this purpose: {{ purpose }}
Its request will be: {{ request }}

There are agents with these purposes:
{% for agent in agents %}
- {{ agent }}
{% endfor %}

Name the one whose purpose covers the request. If each does a different job, however alike its words, say \
none.""",
    "create": """\
Write the instructions for an agent whose purpose is: {{ purpose }}
It will get many requests, such as: {{ request }}

Its tools:
{% for tool in tools %}
- {{ tool }}
{% endfor %}

{% if number == 0 %}
Take the most direct way.
{% elif number == 1 %}
Take a careful way, which checks the input first and the result afterwards.
{% else %}
Take a way that differs from the obvious one, in small steps.
{% endif %}
Write about 50 words, for any such request, with no code and no guess at the form of the data. The agent \
has no API keys. Reply with only the instructions.""",
    "evolve": """\
An agent's purpose is: {{ purpose }}
Its instructions:
{{ prompt }}

It failed at this request: {{ request }}
What it did:
{{ transcript | join("\\n") }}
The criticism: {{ criticism }}

Write better instructions, of about 50 words, for any such request. Reply with only the instructions.""",
    "judge": """\
An agent's purpose is: {{ purpose }}
Today is {{ today }}.
It was asked: {{ request }}
What it did:
{{ transcript | join("\\n") }}

Criticise its work briefly. Then score it from 1 (wrong, invented, or resting on code that failed) to 5 \
(correct, and borne out by what it did).
{% if has_code %}
Last, list the number of each piece of code that the answer rests on. Leave out wrong tries, and mere looks \
at the data.
{% endif %}""",
}
