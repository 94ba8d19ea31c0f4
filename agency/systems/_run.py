"""What the systems share: prompts, a step limit, events, usage and a true reason for stopping."""

import itertools
import logging
import os
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from threading import Lock
from typing import Any

from agency import (
    AgencyError,
    Agent,
    BudgetError,
    BusyError,
    Client,
    Delta,
    Event,
    Message,
    OutputError,
    Reply,
    Request,
    StepLimitError,
    Templated,
    Tool,
    ToolCall,
    Usage,
)
from agency._calls.backend import agent_span, describe
from agency._calls.recorder import Recorder, new_label
from agency._calls.retries import complete_with_default_retries
from agency._calls.scope import current_scope, recorded
from agency._runtime.event_loops import call_and_await
from agency._runtime.threads import in_thread_if_possible
from agency._runtime.workflows import unix_time
from agency._turn.reporting import combine_handlers, with_parent
from agency._turn.state import AgentState
from agency._turn.teams.progress import with_holds
from agency._turn.tool_calls import answer_last_call
from agency._turn.turn import Turn
from agency._util.checks import check_count
from agency._util.templates import Template
from agency._util.text import fix_surrogates
from agency.systems._room import keep_relevant
from agency.tools.files.seen import Seen, with_versions
from agency.wrappers._dates import DATE_SENTENCE

logger = logging.getLogger(__name__)

SHORTER = "A long reply is cut off and cannot be used, so keep yours short."

_MOST_CHARS_ON_LOOP = 200_000  # Ranking more text than this would stall the event loop.


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How a run ended.

    Attributes:
        answer: The answer, or "" if there is none. At a limit, it is the best that the work so far gives.
        stop: The true reason: `"done"`, `"step_limit"`, `"budget"`, `"gave_up"` or, for a program,
            `"depth_limit"`. More may be added.
        usage: The tokens that the run spent, in all of its roles.
        events: All that `on_event` was told.
        usd: What the run cost in US dollars, or None if the price of any call is not known.
    """

    answer: str
    stop: str
    usage: Usage
    events: Sequence[Event] = field(repr=False)
    usd: float | None = None


class GaveUp(Exception):
    """The model cannot do what the system needs of it."""

    stop = "gave_up"


class TooDeep(GaveUp):
    stop = "depth_limit"


class Prompts:
    """A system's templates, with the user's in place of any of the defaults."""

    def __init__(self, defaults: Mapping[str, str], replacements: Mapping[str, str]) -> None:
        for name in replacements:
            if name not in defaults:
                raise ValueError(f"There is no prompt {name!r}. There are: {', '.join(defaults)}.")
        self._templates = {
            name: Template(name, source) for name, source in {**defaults, **replacements}.items()
        }

    def uses(self, name: str, variable: str) -> bool:
        return variable in self._templates[name].variables()

    def render(self, name: str, /, **data: Any) -> str:
        return self._templates[name].render({"today": _today()} | data).strip()


def _today() -> str:
    return date.fromtimestamp(unix_time()).strftime("%A, %Y-%m-%d")


def _new_branch() -> str:
    """Not `new_id`, which in a workflow would shift the later ids of a run that began under release 0.2."""
    return os.urandom(16).hex()


class System:
    """The base of every system: it checks the arguments that they share, and starts each `Run`."""

    def __init__(
        self,
        agent: Agent,
        default_prompts: Mapping[str, str],
        *,
        max_steps: int,
        on_event: Callable[[Event], object] | None,
        prompts: Mapping[str, str] | None,
    ) -> None:
        if isinstance(agent, Templated):
            agent = agent.agent
        if not isinstance(agent, Agent):
            raise TypeError(f"{type(self).__name__} takes an Agent first, not {type(agent).__name__}.")
        check_count("max_steps", max_steps)
        self.prompts = Prompts(default_prompts, prompts or {})
        self.agent = agent
        self._max_steps = max_steps
        self._on_event = combine_handlers(agent.config.on_event, on_event)
        self._running = Lock()
        self._branch = _new_branch()

    @contextmanager
    def _one_at_a_time(self) -> Iterator[None]:
        """For a system whose runs follow on from one another."""
        if not self._running.acquire(blocking=False):
            raise BusyError(
                f"This {type(self).__name__} is in the middle of a run. Wait for it, or make another."
            )
        try:
            yield
        finally:
            self._running.release()

    def _start(self, goal: str, *, is_separate: bool = False) -> "Run":
        """A system's runs share what tools keep, such as variables or a login, unless they are separate."""
        if not isinstance(goal, str) or not goal.strip():
            raise ValueError(f"{type(self).__name__}.run() needs a text to work on.")
        branch = _new_branch() if is_separate else self._branch
        return Run(self.agent, fix_surrogates(goal), self.prompts, self._max_steps, self._on_event, branch)


class Run:
    """One run of a system.

    Attributes:
        name: The agent's name, at the root of the run's events.
        goal: What the user asked for.
        client: The agent's client, for every role of the run.
        answer: What to give as the answer if the run stops early.
    """

    def __init__(
        self,
        agent: Agent,
        goal: str,
        prompts: Prompts,
        max_steps: int,
        on_event: Callable[[Event], object] | None,
        branch: str,
    ) -> None:
        self.name = agent.name
        self.goal = goal
        self.prompts = prompts
        self.client = SystemClient(agent.config.client)
        self.answer = ""
        self.steps_left = max_steps
        self._agent = agent
        self._branch = branch
        self._on_event = on_event
        self._events: list[Event] = []
        self._parents: dict[str, str | None] = {}
        self._recorders: list[Recorder] = []  # One for each time that the run was started or resumed.
        self._call_numbers = itertools.count(1)
        self._latest_calls: list[Message] = []  # They hold the version of each file that the run has read.
        self._shortened: set[str] = set()

    def fork(self, name: str, *, parent: str | None = None, **overrides: Any) -> Agent:
        """Return an agent for one role, whose events and usage belong to this run."""
        options: dict[str, Any] = {
            "client": self.client,
            "on_event": with_parent(self._relay, parent),
            # Specialists and helpers have clients of their own, which `SystemClient` does not reach.
            "stream": False if self._agent.config.stream is None else self._agent.config.stream,
        } | overrides
        return self._agent.fork(name, **options)

    def role(self, role: str, owner: str | None = None, **overrides: Any) -> Agent:
        """Return the agent `owner/role`, which does not stream and by default has no tools."""
        owner = owner or self.name
        options: dict[str, Any] = {"tools": None, "tool_choice": None, "stream": False} | overrides
        return self.fork(f"{owner}/{role}", parent=owner, **options)

    async def ask(
        self,
        role: str,
        prompt: str,
        output: object = None,
        *,
        owner: str | None = None,
        examples: Sequence[Message] = (),
        **overrides: Any,
    ) -> Any:
        """Put one prompt to a role, and return its text or a value of the `output` type."""
        agent = self.role(role, owner, messages=[*self._agent.messages, *examples])
        agent.listen(prompt)
        try:
            return await agent.respond(output=output, **overrides)
        except OutputError as error:
            raise GaveUp(f"The {role} gave no usable answer. {error}") from error

    async def ask_for_text(self, role: str, prompt: str, **options: Any) -> str:
        """Like `ask`. After a broken reply, ask once more for a shorter one, and only then raise `GaveUp`."""
        try:
            text: str = await self.ask(role, prompt, **options)
        except GaveUp:
            text = await self.ask(role, f"{prompt}\n\n{self.prompts.render('shorter')}", **options)
        return text

    async def use(
        self, who: str, tool: Tool, arguments: str, *, about: str = "", in_same_reply: bool = False
    ) -> Any:
        """Call a tool as an agent would, with approval and events. Return its value, or raise `ToolError`.

        An error that is longer than the tool's `max_chars` is cut as by `fit`. `in_same_reply` says that the
        model wrote this call together with the one before, and so has not seen that one's result.
        """

        async def cut_error(text: str) -> str:
            words = f"{about} error failed"  # A log of tests marks what matters with these words.
            return await self.fit_text(f"an error of {tool.name}", text, tool.max_chars, about=words)

        call = ToolCall(f"call_{next(self._call_numbers)}", tool.name, arguments)
        config = replace(self._agent.config, name=who, branch=self._branch, on_event=self._relay, memory=None)
        reply = with_holds(Message("assistant", tool_calls=[call]), 0)
        if not in_same_reply:
            self._latest_calls = [with_versions(reply, Seen([*self._latest_calls, reply]).versions())]
        reply = with_versions(reply, Seen(self._latest_calls).versions())
        with Turn(config, AgentState([reply])) as turn:
            try:
                return await answer_last_call(turn, tool, cut_error)
            finally:
                self._latest_calls += turn.state.messages[1:]

    async def fit(
        self, what: str, texts: Sequence[str], limit: int, *, about: str = "", favour_last: bool = False
    ) -> list[str]:
        """Cut texts as `keep_relevant` does, for `about` and the goal. Tell the user once for each `what`.

        Args:
            what: The texts' name in the `shortened` event, such as "the earlier steps".
        """
        cut = partial(keep_relevant, texts, limit, f"{about} {self.goal}", favour_last=favour_last)
        kept = await in_thread_if_possible(cut) if sum(map(len, texts)) > _MOST_CHARS_ON_LOOP else cut()
        if kept != list(texts):
            await self.report_cut(what)
        return kept

    async def fit_text(self, what: str, text: str, limit: int, *, about: str = "") -> str:
        """Like `fit`, for one text."""
        return "".join(await self.fit(what, [text], limit, about=about))

    async def report_cut(self, what: str) -> None:
        if what not in self._shortened:
            self._shortened.add(what)
            text = f"The model has no room for all of {what}, so it reads the parts that bear on its task."
            await self.emit("shortened", self.name, text)

    async def conclude(self, last_call: Awaitable[str]) -> None:
        """Get an answer for a run that ends early. If this call fails, the run keeps its reason to stop."""
        try:
            self.answer = (await last_call).strip() or self.answer
        except (AgencyError, GaveUp) as error:
            logger.warning("The last call for an answer failed: %s", error)

    def step(self) -> None:
        """Use up one step."""
        if self.steps_left <= 0:
            raise StepLimitError("The run has used its max_steps.")
        self.steps_left -= 1

    async def emit(
        self, kind: str, agent: str, text: str = "", *, parent: str | None = None, **data: Any
    ) -> None:
        await self._publish(Event(kind, agent=agent, parent=parent, text=text, data=data))

    async def outcome(self, work: Awaitable[str]) -> Outcome:
        """Await the run's work, and say how it ended."""
        reason = ""
        config = self._agent.config
        stack = describe(config.client)
        tracer = stack.tracer or current_scope().tracer
        recorder = Recorder(agent=config.name, label=new_label(config))
        with recorded(recorder, tracer=tracer, caller=None), agent_span(tracer, config, stack.backend):
            self._recorders.append(recorder)
            try:
                self.answer, stop = await work, "done"
            except StepLimitError as error:
                stop = "step_limit"
                recorder.report_end(error)
            except BudgetError as error:
                stop, reason = "budget", str(error)
                recorder.report_end(error)
            except GaveUp as error:
                stop, reason = error.stop, str(error)
                recorder.report_end(AgencyError(f"The run stopped as {stop}. {reason}"))
                # A later run can replay the work so far from a cache, and must then ask afresh.
                if (last := recorder.last_success) is not None:
                    await last.invalidate()
        await self.emit("stop", self._agent.name, reason, stop=stop)
        calls = [call for part in self._recorders for call in part.record().calls]
        record = replace(recorder.record(), calls=calls)
        return Outcome(
            answer=self.answer, stop=stop, usage=record.usage, events=tuple(self._events), usd=record.usd
        )

    async def _relay(self, event: Event) -> None:
        if event.kind not in ("text", "reasoning"):  # The message that follows has them whole.
            await self._publish(event)

    async def _publish(self, event: Event) -> None:
        if parent := self._parents.setdefault(event.agent, event.parent):  # An agent keeps its first parent.
            event = replace(event, parent=event.parent or parent)
        self._events.append(event)
        if self._on_event is not None:
            await call_and_await(self._on_event, event)


class SystemClient:
    """Marks the date in a request, and asks for a whole reply: a stream that breaks cannot be retried."""

    def __init__(self, client: Client) -> None:
        self.client = client

    async def complete(self, request: Request) -> Reply:
        today = _today() if any(DATE_SENTENCE.search(message.text) for message in request.messages) else None
        reply = await complete_with_default_retries(self.client, replace(request, sink=None, today=today))
        if request.sink is not None and reply.message.text:
            await request.sink(Delta(reply.message.text))
        return reply
