"""Walking a program's graph, one prompt at a time."""

import copy
import json
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from agency import Agent, ContextOverflowError, Event, MemoryLimitError, StepLimitError, Tool, ToolError
from agency._runtime.threads import in_thread
from agency._schemas.loose_json import parse_arguments
from agency._storage.database import file_or_none
from agency._storage.private import make_private_folder
from agency._util.text import fix_surrogates, shorten
from agency.systems._forms import ShortText, one_of, output_model
from agency.systems._room import room_for
from agency.systems._run import GaveUp, Outcome, System, TooDeep
from agency.systems._tool_text import as_arguments
from agency.systems.programs._cypher import ProgramError
from agency.systems.programs._examples import Optimization, examples_for, fingerprint
from agency.systems.programs._memory import Memory
from agency.systems.programs._prompts import PROMPTS
from agency.systems.programs._state import State
from agency.systems.programs._tools import BUILT_IN, FREE_TEXT, Toolbox, simplified
from agency.systems.programs._workspace import Workspace
from agency.systems.programs.library import Programs, with_dependencies
from agency.systems.programs.program import Graph, Node, Program, error_at
from agency.tools import Human, Python
from agency.tools._results import as_text
from agency.tools.tool import as_tools, refuse_needing_approval
from agency.vectors import Embedder
from agency.wrappers._dates import DATE_SENTENCE

MAX_DEPTH = 32
_LEAST_ROOM = 200
_MOST_QUERY_CHARS = 400  # How much of a node's prompt is used to rank the passages of earlier steps.

_T = TypeVar("_T")


class NeedsUser(GaveUp):
    """A program has asked a question, and nobody is there to answer."""

    stop = "needs_user"


@dataclass(frozen=True, kw_only=True)
class ProgramOutcome(Outcome):
    """An `Outcome`, and two records in HybridAGI's format.

    Attributes:
        chat_history: A dict of `role` ("User" or "AI") and `message` for each thing that was said.
        trace: Every step, as text.
    """

    chat_history: Sequence[Mapping[str, str]] = field(repr=False)
    trace: str = field(repr=False)


class Interpreter(System):
    """Runs graph programs. Its runs may overlap.

    The answer is the last thing that `Speak` said; if nothing was, or the steps ran out, one more call
    writes it. Besides an agent's events, it reports `step`, `decision`, `thought`, `say`, `question`,
    `reply`, `objective`, `upload`, `shortened` and `inference`.

    Args:
        agent: The agent to fork. Its tools and its `approve` apply.
        programs: What `Programs.load` returned, or one `Program`.
        tools: More functions or `Tool`s for actions to name. One may replace a built-in tool.
        entry: The program to start with, in place of `programs.entry`.
        ask_user: A sync or async callable from a question to its answer. A question that gets none ends the
            run as `"needs_user"`.
        workspace: The folder that programs may read, search and change. The default is `path` with `.files`
            added, or else a temporary one.
        isolated: `CodeInterpreter`'s code is always confined, as by `Python()`. True insists on bubblewrap.
        allow_protected: Lets programs reach what is protected in the workspace, such as `.env` and `.git`.
        allow_web: Lets the programs that a model wrote search the web. Your own programs always may.
        path: A SQLite file for written programs, past actions and their vectors.
        embedder: For the searches. The default is `LocalEmbedder()`.
        optimization: What `optimize` returned. Each node is shown its examples.
        language: What `{language}` stands for.
        context_chars: About how much of the earlier steps a prompt may quote. None suits the model.
        max_steps: The most nodes in one run. Calls and ends count.
        on_event: A sync or async callable that gets each `Event`.
        prompts: Jinja texts to replace any of `agency.systems.programs.PROMPTS`.
    """

    def __init__(
        self,
        agent: Agent,
        programs: Programs | Program,
        *,
        tools: Sequence[Tool | Callable[..., Any]] = (),
        entry: str | None = None,
        ask_user: Callable[[str], str | Awaitable[str]] | None = None,
        workspace: str | os.PathLike[str] | None = None,
        isolated: bool | None = None,
        allow_protected: bool = False,
        allow_web: bool = False,
        path: str | os.PathLike[str] | None = None,
        embedder: Embedder | None = None,
        optimization: Optimization | None = None,
        language: str = "English",
        context_chars: int | None = None,
        max_steps: int = 50,
        on_event: Callable[[Event], object] | None = None,
        prompts: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(agent, PROMPTS, max_steps=max_steps, on_event=on_event, prompts=prompts)
        context_chars = room_for(self.agent.config, context_chars)
        if isinstance(programs, Program):
            programs = Programs([programs], entry=programs.name)
        if not isinstance(programs, Programs):
            raise TypeError(f"Interpreter takes Programs.load(path), not {type(programs).__name__}.")
        self._programs = programs
        self._entry = entry or programs.entry
        if self._entry not in programs:
            raise ProgramError(
                f"There is no program {self._entry!r} to start with, only: {', '.join(programs)}."
            )
        self._tools = {simplified(t.name): t for t in (*as_tools(self.agent.config.tools), *as_tools(tools))}
        refuse_needing_approval(self._tools.values(), "Interpreter")
        self._allow_web = allow_web
        self._check(programs[self._entry], programs)
        self._entries = {self._entry, "main"}
        roots = [programs[name] for name in self._entries if name in programs]
        self._protected = self._entries | {
            p.name for root in roots for p in with_dependencies(root, programs)
        }
        self._human = Human(ask_user) if ask_user else None
        self._model_plays_user = False
        path = file_or_none(path)
        if workspace is None and path is not None:
            workspace = Path(f"{os.fspath(path)}.files").expanduser()
            make_private_folder(workspace)
        self._workspace = Workspace(workspace, allow_protected=allow_protected)
        self._workspace.refuse_inside(filter(None, [path, *(program.path for program in programs.values())]))
        self._isolated = isolated or None  # To `Python`, False would mean the open machine.
        self._allow_protected = allow_protected
        self._memory = Memory(path, embedder, programs)
        self._optimization = optimization
        self._language = language
        self.context_chars = context_chars

    async def run(self, objective: str) -> ProgramOutcome:
        """Run the entry program towards an objective."""
        run = self._start(objective, is_separate=True)
        written = {
            name: p for name, p in (await self._memory.written()).items() if name not in self._protected
        }
        programs = {**self._programs, **written}
        outputs = [node.output for program in programs.values() for node in program.nodes if node.output]
        variables = dict.fromkeys(outputs, "") | {"language": self._language}
        state = State(run, run.goal, programs, variables, room=self.context_chars)
        state.say("User", run.goal)
        outcome = await run.outcome(self._work(state))
        return ProgramOutcome(**vars(outcome), chat_history=tuple(state.chat), trace="\n".join(state.trace))

    async def temporary_copy(self, *, agent: Agent, optimization: Optimization | None = None) -> Self:
        """Return an interpreter for trial runs, which leave this one's workspace and database as they are.

        The trial has a copy of the workspace and of the written programs. The model plays the user, unless
        the interpreter has tools of yours. Your tools really run, so then only `ask_user` may answer.

        Args:
            agent: Takes the place of this interpreter's agent, whose tools and `approve` still apply.
            optimization: The examples to show its nodes, if any.
        """
        trial: Self = copy.copy(self)
        trial.agent = agent.fork(approve=self.agent.config.approve)
        trial._optimization, trial._model_plays_user = optimization, not self._tools
        trial._memory = await self._memory.temporary_copy()
        trial._workspace = await in_thread(self._workspace.temporary_copy)
        return trial

    async def _work(self, state: State) -> str:
        run = state.run
        try:
            await self._call(state, state.programs[self._entry], run.goal, depth=1)
        except StepLimitError:
            await run.conclude(self._write_answer(state, unfinished=True))
            raise
        return run.answer or await self._write_answer(state, unfinished=False)

    async def _write_answer(self, state: State, *, unfinished: bool) -> str:
        async def render() -> str:
            steps = await _steps(state)
            return self.prompts.render(
                "finish", objective=state.objective, steps=steps, unfinished=unfinished
            )

        _, answer = await _ask_within_room(state, render, partial(state.run.ask_for_text, "writer"))
        state.say("AI", answer)
        return answer

    async def _call(self, state: State, program: Program, purpose: str, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise TooDeep(f"Programs may call one another to a depth of {MAX_DEPTH}.")
        state.record(f"Call Program: {program.name}", f"Program Purpose: {purpose}")
        graph = Graph(program)
        node = graph.after(graph.reachable()[0])
        while True:
            state.run.step()
            text = f"{program.name}: {node.purpose}"
            await state.run.emit("step", state.run.name, text, program=program.name, node=node.id)
            answer = None
            if node.kind == "end":
                state.record(f"End Program: {program.name}")
                return
            if node.kind == "decision":
                choices = [edge.label for edge in graph.exits[node.id]]
                answer = await self._decide(state, program, node, choices)
            elif node.kind == "action":
                await self._act(state, program, node)
            else:
                state.to_call = state.programs[node.program]
            if callee := state.to_call:  # Named by this node, or chosen by its CallProgram.
                state.to_call = None
                await self._call(state, callee, node.purpose, depth + 1)
            node = graph.after(node, answer)

    async def _decide(self, state: State, program: Program, node: Node, choices: list[str]) -> str:
        answer, reason = choices[0], ""
        if len(choices) > 1:
            verdict = output_model(reason=ShortText, answer=one_of(choices))
            chosen = await self._infer(state, program, node, "decide", verdict, choices=choices)
            answer, reason = chosen.answer, chosen.reason
        question, _ = state.fill(node)
        state.record(
            f"Decision Purpose: {node.purpose}", f"Decision Question: {question}", f"Decision: {answer}"
        )
        await state.run.emit("decision", state.run.name, f"{question} {answer}", answer=answer, reason=reason)
        return answer

    async def _act(self, state: State, program: Program, node: Node) -> None:
        method = None if simplified(node.tool) in self._tools else BUILT_IN[simplified(node.tool)]
        try:
            fields, value = await self._use(state, program, node, method)
        except ToolError as error:  # A later decision of the program can deal with the error.
            fields, value = {"error": str(error)}, f"Error: {error}"
        if node.output:
            state.variables[node.output] = value
        shown = fix_surrogates(json.dumps(fields, indent=2, ensure_ascii=False)) if fields else "None"
        state.record(f"Action Purpose: {node.purpose}", f"Action: {shown}")
        if fields and method != "search_actions":
            await self._memory.note_action("\n".join([node.purpose, *map(as_text, fields.values())]))

    async def _use(self, state: State, program: Program, node: Node, method: str | None) -> tuple[Any, Any]:
        """Run a node's tool. Return the fields for the trace, and the value for a variable."""
        toolbox = self._toolbox(state)
        if method in FREE_TEXT:
            text, _ = state.fill(node)
            if not node.literal:
                text = await self._infer(state, program, node, "write", wanted=FREE_TEXT[method])
            fields = await getattr(toolbox, method)(text.strip())
        else:
            tool = toolbox.tool(method) if method else self._tools[simplified(node.tool)]
            arguments = await self._arguments(state, program, node, tool)
            fields = await state.run.use(state.run.name, tool, arguments)
            if method is None:
                what, about = f"the result of {tool.name}", f"{state.objective} {node.purpose}"
                result = await state.run.fit_text(what, as_text(fields), tool.max_chars, about=about)
                return (parse_arguments(arguments) or {}) | {"observation": result}, fields
        return fields, next(iter(fields.values())) if fields and len(fields) == 1 else fields or ""

    async def _arguments(self, state: State, program: Program, node: Node, tool: Tool) -> str:
        if node.literal or not tool.schema.get("properties"):
            return as_arguments(tool, state.fill(node)[0])
        description = "\n".join(filter(None, [tool.description, tool.instructions]))
        about = {"tool": tool.name, "description": description}
        return json.dumps(
            await self._infer(state, program, node, "act", tool.schema, **about), ensure_ascii=False
        )

    async def _infer(
        self, state: State, program: Program, node: Node, template: str, output: object = None, **data: Any
    ) -> Any:
        """Put a node's prompt to the model, after the node's examples."""
        text, variables = state.fill(node)
        about = f"{node.purpose} {shorten(text, _MOST_QUERY_CHARS)}"

        async def fit(what: str, value: str, limit: int) -> str:
            return await state.run.fit_text(what, value, limit, about=f"{state.objective} {about}")

        async def render() -> str:
            # A node's prompt, with the variables in it, is cut only once the model has refused a prompt.
            # It is never cut if the reply goes to a tool or a variable, where nothing would show the loss.
            may_cut = state.room < self.context_chars and template != "act" and not node.output
            most = max(state.room, len(node.prompt)) if may_cut else len(text)
            return self.prompts.render(
                template,
                objective=state.objective,
                steps=await _steps(state, about),
                variables={n: await fit(f"the variable {n}", v, state.room) for n, v in variables.items()},
                purpose=node.purpose,
                prompt=await fit(f"the prompt of {node.purpose!r}", text, most),
                **data,
            )

        examples = examples_for(self._optimization, program, node) if self._optimization else []
        role = "decider" if node.kind == "decision" else "actor"
        if output is None:
            ask = partial(state.run.ask_for_text, role, examples=examples)
        else:
            ask = partial(state.run.ask, role, output=output, examples=examples)
        prompt, value = await _ask_within_room(state, render, ask)
        if node.kind == "action":
            state.action_prompt = prompt
        where = {"program": program.name, "node": node.id, "fingerprint": fingerprint(program, node)}
        undated = DATE_SENTENCE.sub("", prompt, count=1)  # The prompt may be an example on another day.
        await state.run.emit("inference", state.run.name, prompt=undated, reply=as_text(value), **where)
        return value

    async def _ask(self, state: State, question: str) -> str:
        if self._model_plays_user:
            lines = [f"{said['role']}: {said['message']}" for said in state.chat]
            chat = await state.run.fit(
                "the conversation", lines, state.room, about=question, favour_last=True
            )
            prompt = self.prompts.render("user", chat=chat)
            return await state.run.ask_for_text("user", prompt)
        if self._human is not None:
            with suppress(ToolError):  # The input has ended. A later decision must not guess the answer.
                if (answer := await self._human.run(question)) is not None:
                    return fix_surrogates(str(answer))
        raise NeedsUser(f"Nobody is there to answer the program's question: {question}")

    def _toolbox(self, state: State) -> Toolbox:
        return Toolbox(
            state=state,
            memory=self._memory,
            workspace=self._workspace,
            page_chars=max(state.room // 4, 200),
            entries=self._entries,
            protected=self._protected,
            check=self._check,
            ask=partial(self._ask, state),
            code_tool=self._code_tool,
        )

    def _code_tool(self) -> Python:
        """Return a new `Python` for each action, since runs may overlap."""
        root = self._workspace.root
        return Python(workspace=root, isolated=self._isolated, allow_protected=self._allow_protected)

    def _check(self, first: Program, programs: Mapping[str, Program]) -> None:
        """Raise `ProgramError` if a run of this program could come to something missing or not allowed."""
        known = BUILT_IN.keys() | self._tools.keys()
        for program in with_dependencies(first, programs):
            may_search = self._allow_web or program is self._programs.get(program.name)
            for node in Graph(program).reachable():
                name = simplified(node.tool)
                if node.tool and name not in known:
                    raise error_at(program, node, f"There is no tool {node.tool!r}.")
                if name not in self._tools and BUILT_IN.get(name) == "search_web" and not may_search:
                    cause = "A written program may search the web only if the user sets allow_web=True."
                    raise error_at(program, node, cause)


async def _steps(state: State, about: str = "") -> list[str]:
    """Return the steps for a prompt, and tell the user if any text had to go."""
    if sum(map(len, state.recent)) <= state.room:
        return list(state.recent)
    await state.run.report_cut("the earlier steps")
    return await in_thread(lambda: state.quoted(about))  # Ranking the passages would stall the event loop.


async def _ask_within_room(
    state: State, render: Callable[[], Awaitable[str]], ask: Callable[[str], Awaitable[_T]]
) -> tuple[str, _T]:
    """Return a prompt and its answer. Each time that the model finds it too long, halve the run's room."""
    while True:
        prompt = await render()
        try:
            return prompt, await ask(prompt)
        except (ContextOverflowError, MemoryLimitError):
            state.room = min(state.room, len(prompt)) // 2
            if state.room < _LEAST_ROOM:
                raise
