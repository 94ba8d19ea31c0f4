"""Scripting a system's model, and an embedder that needs none."""

import json
import re
import zlib

from agency import Agent
from agency.systems import Interpreter, Program, Programs
from agency.testing import ScriptedClient

from support.helpers import calling


class Words:
    """Texts are near when they share words."""

    def __init__(self, model="words", size=512):
        self.model, self.size, self.seen = model, size, []

    async def embed(self, texts):
        self.seen += texts
        vectors = [[0.0] * self.size for _ in texts]
        for vector, text in zip(vectors, texts, strict=True):
            for word in re.findall(r"\w+", text.lower()):
                vector[zlib.crc32(word.encode()) % self.size] += 1
        return vectors


def filled(**fields):
    return json.dumps(fields)


def scripted(*steps, name="a", default=None, **options):
    client = ScriptedClient(*steps, default=default)
    return Agent(name, client=client, **options), client


def served(model, endpoint="https://api.openai.com/v1", **options):
    """A scripted client that only names a vendor."""
    client = ScriptedClient(**options)
    client.endpoint, client.model = endpoint, model
    return client


def prompts(client):
    return [request.messages[-1].text for request in client.requests]


def roles(outcome):
    """Who was asked, in order."""
    replies = [e for e in outcome.events if e.kind == "message" and e.data["role"] == "assistant"]
    return [event.agent for event in replies]


def of_kind(outcome, kind):
    return [event.text for event in outcome.events if event.kind == kind]


ENDS = '(start:Control {name:"Start"}), (end:Control {name:"End"})'


def chain(*nodes, about=""):
    """The text of a program that goes straight through these nodes."""
    path = "".join(f"-[:NEXT]->(n{number}:{node})" for number, node in enumerate(nodes))
    return f"// @desc: {about}\nCREATE {ENDS},\n(start){path}-[:NEXT]->(end)"


def action(tool, literal=None, **properties):
    """An Action node. With `literal`, it needs no model."""
    if literal is not None:
        text = literal if isinstance(literal, str) else json.dumps(literal)
        properties |= {"prompt": text, "disable_inference": "true"}
    written = ", ".join(f"{key}:{json.dumps(value)}" for key, value in ({"tool": tool} | properties).items())
    return f"Action {{{written}}}"


def interpreting(main, *steps, others=None, agent=None, **options):
    made, client = scripted(*steps, **agent or {})
    programs = [Program.parse(text, name) for name, text in ({"main": main} | (others or {})).items()]
    return Interpreter(made, Programs(programs), **{"embedder": Words()} | options), client


def using(command, tool, arguments, cwd):
    """Return a command's words, and the replies of a model that makes one call and then says "Done."."""
    given = json.dumps(arguments)
    if command == "react":
        return [command], [f"Action: {tool}\n{given}", "Final Answer: Done."]
    if command == "tasks":
        return [command], [
            calling(tool, **arguments),
            "Done.",
            filled(lacking="", met=True, tasks=[], deliverable=[1]),
        ]
    if command == "program":
        (cwd / "main.cypher").write_text(chain(action(tool, arguments), action("Speak", "Done.")))
        return ["program", "run", "main.cypher"], []
    if command == "society":
        plan = filled(steps=[{"action": "use", "goal": "x"}])
        yes = filled(opinion="Fine.", approved=True)
        review = [] if tool == "skill" else [yes]  # Loading a skill has no effects.
        return [command], [plan, yes, filled(tool=tool, input=given), *review, yes, "Done."]
    done = filled(action="answer", input="Done.")
    delegate = filled(action="delegate", purpose="Calculate with numbers", input="x")
    return [command], [delegate, filled(action=tool, input=given), done, filled(criticism="x", score=5), done]
