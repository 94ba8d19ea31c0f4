"""What the model is asked in the task loop."""

from agency.systems._repeats import NUDGE
from agency.systems._run import SHORTER

PROMPTS = {
    "execute": """\
You are doing one task towards this objective: {{ objective }}
Today is {{ today }}.
{% if results %}

What earlier tasks found:
{{ results | join("\\n\\n") }}
{% endif %}
{% if readings %}

What their tools returned. Do not read again what is still current, unless you need a part that is cut. \
The rest may have changed.
{{ readings | join("\\n\\n") }}
{% endif %}

Your reply may go to the user as it stands, so write only the result, with no plan and no list of what is \
still to do. If you cannot do the task, say why.
Do this task now, and reply with its result: {{ task }}""",
    "meanwhile": """\
While your task was stopped, other tasks did and found this:
{{ results | join("\\n\\n") }}

Go on with your task, and repeat nothing that is done.""",
    "changed": """\
While your task was stopped, what these calls returned has changed. Make one again before you rely on it.
{{ calls | join("\\n") }}""",
    "repeat": NUDGE,
    "shorter": SHORTER,
    "review": """\
Objective: {{ objective }}
Today is {{ today }}.
{% if readings %}

What the tasks' tools returned, to check the results against:
{{ readings | join("\\n\\n") }}
{% endif %}
{% if finished %}

Tasks done earlier:
{{ finished | join("\\n") }}
{% endif %}
{% if waiting %}

Tasks waiting:
{{ waiting | join("\\n") }}
{% endif %}

Task just done: {{ id }}. {{ task }}
Its result: {{ result }}

Compare the results with the objective, and ask for no more than it does. Say briefly what it still lacks, \
or "Nothing", and whether it is met. Where characters are left out here, the result is stored whole.
If it is not met, list the new tasks that it needs, up to {{ most }}, in the order in which to do them. \
Repeat no task that is done or waiting, and add none that only joins results. Steps left, one for each task: \
{{ steps_left }}.
If it is met, and some results as they stand are what the user asked for, give their tasks' numbers in order \
as the deliverable. Give none if an answer has still to be written, or if they hold notes on the work.""",
    "prioritise": """\
Objective: {{ objective }}

Tasks waiting, each with its number:
{{ waiting | join("\\n") }}

Give their numbers in the order in which to do them. A task comes after any that it depends on.\
{% if steps_left < count %} Only the first {{ steps_left }} will be done, so put first what the objective \
needs most.{% endif %}""",
    "answer": """\
Objective: {{ objective }}
Today is {{ today }}.

What the tasks found:
{{ results | join("\\n\\n") }}

Write the final answer to the objective from those results. Where they hold a text that the objective asks \
for, give it in full.{% if not met %} The work is unfinished, so say what is missing.{% endif %}""",
}
