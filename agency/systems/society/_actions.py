"""The actions that a person may take, and running `invite`, `build` and `use`. `Society` runs `talk`."""

import ast
import json
from typing import Any

from agency import Tool, ToolError
from agency._schemas.loose_json import parse_arguments
from agency._util.text import normalised, one_line
from agency.systems._forms import Name, ShortText, one_of, output_model, up_to
from agency.systems._repeats import action_key
from agency.systems._tool_text import as_arguments, sole_parameter, unfenced
from agency.systems.society._filtered import without_result
from agency.systems.society._people import USER, BuiltTool, Job, Member
from agency.systems.society._store import SocietyStore
from agency.tools import Files, Python, Sandbox, Skills
from agency.tools._results import as_text
from agency.tools.code.functions import functions_of
from agency.tools.files.tool import READ_ONLY_ACTIONS
from agency.tools.tool import FunctionTool, as_name

MOST_CALLS = 4  # In one step of a plan.


class Setback(Exception):
    """A plan cannot go on, and another is needed."""


class Actions:
    """Holds the people, and runs and stores their actions."""

    def __init__(
        self, leader: Member, code_tool: Tool, store: SocietyStore | None, *, max_people: int, max_depth: int
    ) -> None:
        self.people = store.load() if store else [leader]
        self._store = store
        self._code_tool = code_tool
        self._max_people = max_people
        self._max_depth = max_depth

    def possible(self, job: Job) -> list[str]:
        """Return the actions that a plan may hold. A plan may invite somebody and then talk to them."""
        may_go_deeper = len(job.waiting) < self._max_depth
        may_invite = may_go_deeper and len(self.people) < self._max_people
        allowed = {
            "invite": may_invite,
            "talk": may_invite or (may_go_deeper and bool(job.free_friends)),
            "build": self._code_tool.name in job.person.tools,
            "use": bool(job.person.tools),
        }
        return [action for action in allowed if allowed[action]]

    def form(self, job: Job, action: str) -> Any:
        """Return the type that the executor fills in."""
        tools = job.person.tools
        if action == "invite":
            if len(self.people) >= self._max_people:
                raise Setback(f"There are {self._max_people} people, so no more can be invited.")
            handed = {"tools": up_to(len(tools), one_of(tools))} if tools else {}
            return output_model(name=Name, persona=ShortText, **handed)
        if action == "talk":
            if not job.free_friends:
                raise Setback("There is nobody to talk to. Invite somebody first.")
            return output_model(to=one_of(job.free_friends), message=str)
        if action == "build":
            return output_model(name=Name, description=ShortText, code=str)
        call = {"tool": one_of(tools), "input": str}
        return output_model(**call, more_calls=(up_to(MOST_CALLS - 1, output_model(**call)), []))

    def has_effects(self, job: Job, action: str, fields: dict[str, Any]) -> bool:
        """Whether an action may have effects. What a friend does about a message is reviewed by itself."""
        if action == "use":
            return not _only_reads(*self._call(job, **fields))
        return action == "build"

    def key(self, job: Job, action: str, fields: dict[str, Any]) -> str:
        """Return a key that is equal for two actions that are the same."""
        if action == "invite":
            return json.dumps([action, normalised(fields["name"]), sorted(fields.get("tools", ()))])
        if action == "use":
            tool, arguments = self._call(job, fields["tool"], fields["input"].strip())
            return action_key(tool.name, arguments)
        # Building a tool again is no repeat if other code has replaced it since, so that code is in the key.
        name = as_name(fields["name"].strip()) if action == "build" else ""
        held = getattr(job.person.tools.get(name), "code", "")
        if action == "build" and held == unfenced(fields["code"]):
            held = ""
        return json.dumps([action, held, *(value.strip() for value in fields.values())])

    async def invite(self, job: Job, name: str, persona: str, tools: list[str] | None = None) -> str:
        name = one_line(name.replace("/", " "))  # In an event, a slash separates a name from a role.
        taken = ["", USER, *(person.name for person in self.people)]
        if normalised(name) in map(normalised, taken):
            raise Setback(f"The name {name!r} is not free.")
        handed = {tool: job.person.tools[tool] for tool in tools or ()}
        guest = Member(name=name, persona=persona, friends=[job.person], tools=handed)
        self.people.append(guest)
        job.person.friends.append(guest)
        if self._store:
            await self._store.add_person(guest, job.person)
        await job.run.emit("joined", name, persona, parent=job.person.name, tools=list(handed))
        return f"You invited {name}."

    async def build(self, job: Job, name: str, description: str, code: str) -> str:
        name, code = as_name(name.strip()), unfenced(code)
        if not name.strip("_-"):
            raise Setback("A tool's name needs letters from a to z.")
        if isinstance(job.person.tools.get(name), Tool):  # Only a `BuiltTool` may be replaced.
            raise Setback(f"You already have a tool named {name}.")
        try:
            statements = ast.parse(code).body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise Setback(f"The code of {name} is not Python: {error}") from None
        if not any(isinstance(node, ast.FunctionDef) and node.name == "run" for node in statements):
            raise Setback(f"The code of {name} does not define run(text).")
        job.person.tools[name] = BuiltTool.of(name, description, code)
        if self._store:
            await self._store.add_tool(job.person, name)
        await job.emit("built", f"{name}\n{code}", name=name)
        return f"You built {name}."

    async def remember(self, job: Job, texts: list[str]) -> None:
        if job.was_filtered:
            texts = [without_result(text) for text in texts]
        job.person.memory.extend(texts)
        if self._store:
            await self._store.add_memories(job.person, texts)

    async def use(self, job: Job, tool: str, input: str, *, in_same_reply: bool) -> str:
        chosen, arguments = self._call(job, tool, input)
        try:
            result = await job.run.use(
                job.person.name, chosen, arguments, about=job.topic, in_same_reply=in_same_reply
            )
            shown = "".join(await job.fit(f"result from {tool}", [as_text(result)], chosen.max_chars))
        except ToolError as error:
            job.unfinished.append(f"Using {tool} on {input!r} failed: {error}")
            raise Setback(job.unfinished[-1]) from None
        except BaseException:
            job.unfinished.append(f"Using {tool} on {input!r} was interrupted, and may have taken effect.")
            raise
        return f"You used {tool} on {input!r}, and got: {shown}"

    def _call(self, job: Job, tool: str, input: str) -> tuple[Tool, str]:
        """Return the tool that would run, and the JSON of its arguments."""
        chosen = job.person.tools[tool]
        if isinstance(chosen, BuiltTool):  # Run by the code tool, so that `approve` sees all the code.
            code = f"{chosen.code}\nprint(run({input!r}))"
            return self._code_tool, json.dumps({sole_parameter(self._code_tool): code})
        return chosen, as_arguments(chosen, unfenced(input))


def _only_reads(tool: Tool, arguments: str) -> bool:
    """Whether a call is known only to read or to compute.

    A subclass may do more than its base. A web request is an effect, since its address can carry data away.
    """
    if not isinstance(tool, FunctionTool) or tool.run is not tool._function:  # noqa: SLF001
        return False  # `dataclasses.replace` can give a tool of any class another `run`.
    if type(tool) is Files:
        effective, _ = tool._effective_arguments(arguments)  # noqa: SLF001
        return (parse_arguments(effective) or {}).get("action") in READ_ONLY_ACTIONS
    if type(tool) is Sandbox or type(tool) is Python:
        return not tool.has_side_effects and not functions_of(tool)
    return type(tool) is Skills
