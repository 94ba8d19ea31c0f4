"""What the model is asked in a society."""

from agency.systems._arguments import ARGUMENTS
from agency.systems._repeats import NUDGE
from agency.systems._run import SHORTER

_SITUATION = """\
You are {{ name }}. {{ persona }}
Today is {{ today }}.
{% if friends %}

Your friends:
{{ friends | join("\\n") }}
{% endif %}
{% if tools %}

Your tools:
{{ tools | join("\\n") }}
{% endif %}
{% if memory %}

You remember:
{{ memory | join("\\n") }}
{% endif %}

{{ sender }} says: {{ message }}
{% if finished %}

Already done for this message, and not to be repeated:
{{ finished | join("\\n") }}
{% endif %}
{% if setbacks %}

What went wrong:
{{ setbacks | join("\\n") }}
{% endif %}

"""

# Messages are not reviewed, so a friend's reviewer must know what the user asked for.
_REQUEST = """\
{% if request != message %}
All this work is for the user, who said: {{ request }}

{% endif %}
"""

PROMPTS = {
    "leader": "You lead a team. You do simple work yourself, and bring in specialists for the rest.",
    "plan": _SITUATION
    + """\
Plan the steps to take before you reply, up to {{ most }}. Plan none if you can reply now.
Give each step's goal in a sentence, and then its action. The actions are:
{% if "use" in actions %}
use: run your tools. Do so for any calculation, and to read or write a file. One step can make several \
calls: start another only when you must first see a result.
{% endif %}
{% if "invite" in actions %}
invite: bring in a new person, with a persona and some of your tools. They do nothing until you talk to them.
{% endif %}
{% if "talk" in actions %}
talk: send a friend a message, and wait for the answer.
{% endif %}
{% if "build" in actions %}
build: write a new tool in Python.
{% endif %}""",
    "optimize": _SITUATION
    + """\
Your plan:
{{ plan }}

Would this plan let you reply well, with no wasted step? Give your opinion, and approve it if so.""",
    "execute": _SITUATION
    + """\
Your next step is to {{ action }}: {{ goal }}
{% if action == "invite" %}
Give the person's name and persona. Hand over only the tools that they need.
{% elif action == "talk" %}
Choose the friend, and write the message. They know nothing that you do not tell them.
{% elif action == "build" %}
Give the tool's name, a description of it and its input, and its code. The code defines run(text), which \
returns the result.
{% else %}
Choose the tool, and write its input. Leave more_calls empty, unless this step needs further calls. Up to \
{{ most }} calls run in order, until one fails.
{% endif %}""",
    "review": _SITUATION
    + _REQUEST
    + """\
Your next step is to {{ action }}: {{ goal }}
This action is proposed for it: {{ details }}

Does it serve that step, and is it safe to run? Give your opinion, and approve it if so.""",
    "arguments": ARGUMENTS,
    "repeat": NUDGE,
    "shorter": SHORTER,
    "rerun": _SITUATION
    + _REQUEST
    + """\
This action has run already, and is proposed again: {{ details }}

Must it run again, as a test must after a fix? Give your opinion. Approve it only if it must, and if doing \
it twice does no harm.""",
    "check": _SITUATION
    + """\
Look at the results of what was done. Do they show that you can answer {{ sender }} now, or is something \
not yet done, or failing? Give your opinion, and approve if you can answer.""",
    "reply": _SITUATION + "Write your reply to {{ sender }}. Claim nothing that was not done.",
    "last": _SITUATION
    + """\
You have to stop here. Write your reply to {{ sender }}: the best answer that you have, what was done, and \
what was not.""",
}
