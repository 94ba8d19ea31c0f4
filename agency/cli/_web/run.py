"""One run in a conversation. It belongs to the server, and goes on whether or not a page is open."""

import asyncio
import logging
import time
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from agency import AgencyError, Agent, Decline, Event, OutputError, StepLimitError, ToolCall
from agency._calls.recorder import Recorder
from agency._conversations.holder import Holder
from agency._turn import recovery
from agency._util.text import shorten
from agency.cli._approval import spelled_out
from agency.cli._report import recording, unusable_reply
from agency.cli._view import describe_event
from agency.cli._web.conversation import RUN_AFRESH, Conversation, Entry, Spending
from agency.cli._web.store import Store
from agency.cli._web.systems import Systems
from agency.config import Decision
from agency.systems import Outcome, TaskOutcome

logger = logging.getLogger(__name__)

_SAVE_SECONDS = 0.5
_LONGEST_STEP = 2000
# Kinds of event that the chat or a panel shows in another way than as a step.
_NOT_STEPS = ("inference", "question", "reply", "queue", "step", "stop", "stored")

# A weak reference, since the timers and connections that a run starts keep its context long after it ends.
_current: ContextVar[Callable[[], "Run | None"]] = ContextVar("current_run", default=lambda: None)


def _is_step(event: Event) -> bool:
    is_in_the_chat = event.kind in ("heard", "answer") and event.parent is None
    return event.kind not in _NOT_STEPS and not is_in_the_chat


class WarningsToChat(logging.Handler):
    """Shows a run's warnings, such as a retry, in its chat."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == recovery.logger.name:  # The chat shows the `left_out` event, which says the same.
            return
        if (run := _current.get()()) is not None and run.conversation.is_running:
            run.loop.call_soon_threadsafe(run.conversation.add, "note", record.getMessage())


@dataclass
class _Approval:
    """A call that is put to the user.

    Attributes:
        is_shown: Is done once the entry shows the decision, and is stored.
        is_taken: Whether the plain agent has been given the decision.
    """

    entry: Entry
    call_id: str
    decision: asyncio.Future[bool | Decline] = field(default_factory=asyncio.Future)
    is_shown: asyncio.Future[None] = field(default_factory=asyncio.Future)
    is_taken: bool = False
    has_started: bool = False
    has_ended: bool = False


class Run:
    """Gets a system's events, questions and calls, and puts them in the conversation.

    Attributes:
        ended: Is done once the run has ended and is stored.
        to_confirm: The names of the tools whose calls the user must confirm, each with where it runs.
    """

    def __init__(
        self, conversation: Conversation, text: str, systems: Systems, store: Store, *, afresh: bool
    ) -> None:
        self.conversation = conversation
        self.loop = asyncio.get_running_loop()
        self.to_confirm: dict[str, str] = {}
        self._systems = systems
        self._store = store
        self._spent_before = conversation.spent
        self._recorder: Recorder | None = None
        self._holder: Holder | None = None
        self._has_opened: asyncio.Future[None] = self.loop.create_future()
        self._reply: Entry | None = None
        self._reasoning: Entry | None = None
        self._answer: asyncio.Future[str] | None = None
        self._one_question = asyncio.Lock()
        # The approvals by the numbers of their entries. Entries that are open already predate a restart.
        self._approvals = {
            number: _Approval(entry, entry.key)
            for number, entry in enumerate(conversation.entries)
            if entry.is_open and entry.kind == "approval"
        }
        self._running_tools = 0
        self._last_event = time.monotonic()
        self._stopped_as = ""
        conversation.is_running = True
        conversation.board.begin(
            systems.root_name(conversation), "thinking" if conversation.system == "Agent" else "working"
        )
        self._work = asyncio.create_task(self._run_system(text, afresh))
        self.ended = asyncio.create_task(self._save_until_done())

    @property
    def needs_user(self) -> bool:
        return self._answer is not None or not all(each.decision.done() for each in self._approvals.values())

    @property
    def takes_text(self) -> bool:
        return self._answer is not None or self.conversation.system == "Agent"

    @property
    def status(self) -> str:
        if self.needs_user:
            return "Waiting for your approval." if self._answer is None else "Waiting for your answer."
        doing = "Running a tool" if self._running_tools else "Working"
        if any(card.status == "thinking" for card in self.conversation.board.cards.values()):
            doing = "Waiting for the model" if self._reasoning is None else "Thinking"
        return f"{doing}: {time.monotonic() - self._last_event:.0f} s"

    async def wait_until_steerable(self) -> None:
        """Wait until the plain agent's turn is under way. If that turn is over, wait for the run to end."""
        if self.conversation.system == "Agent":
            await self._wait_for(self._has_opened)
            if self._holder is None:
                await asyncio.shield(self.ended)

    async def give(self, text: str, key: str) -> None:
        """Answer the open question, or steer the agent."""
        holder = self._holder
        if self._answer is not None and not self._answer.done():
            self._answer.set_result(text)
        elif holder is not None:
            holder.agent.steer(text)
        else:
            raise ValueError("This run takes no message now. Wait for it, or cancel it.")
        self.conversation.add("you", text, key=key)
        if holder is not None:
            await holder.save()

    async def decide(self, number: int, decision: bool | Decline) -> None:
        """Return once the chat shows a decision on this call, or the run has ended."""
        approval = self._approvals[number]
        if not approval.decision.done():
            approval.decision.set_result(decision)
        await self._wait_for(approval.is_shown)

    async def stop(self, status: str) -> None:
        if not self._stopped_as:  # To cancel the work again would interrupt its clean-up.
            self._stopped_as = status
            self._work.cancel()
        await asyncio.shield(self.ended)

    async def ask(self, question: str) -> str:
        async with self._one_question:
            self.conversation.add("agent", question)
            self._answer = self.loop.create_future()
            try:
                return await self._answer
            finally:
                self._answer, self._last_event = None, time.monotonic()

    def note(self, line: str) -> None:
        self.conversation.add("note", line)

    async def approve(self, call: ToolCall) -> bool | Decline:
        """Wait for the user's decision on a system's call. Only the plain agent pauses instead."""
        if call.name not in self.to_confirm:
            return True
        approval = self._put_to_user(call, key="")
        decision = await approval.decision
        await self._show_decision(approval)
        return decision

    async def decisions(self, awaiting: Sequence[ToolCall]) -> dict[str, Decision]:
        known = {each.call_id: each for each in self._approvals.values() if each.entry.is_open}
        approvals = [known.get(call.id) or self._put_to_user(call, key=call.id) for call in awaiting]
        await asyncio.wait([each.decision for each in approvals], return_when=asyncio.FIRST_COMPLETED)
        decided = [each for each in approvals if each.decision.done()]
        for approval in decided:
            approval.is_taken = True
        return {approval.call_id: approval.decision.result() for approval in decided}

    async def show_decisions(self, _: Agent) -> None:
        for approval in list(self._approvals.values()):
            if approval.is_taken and approval.entry.is_open:
                await self._show_decision(approval)

    def set_holder(self, holder: Holder | None) -> None:
        self._holder = holder
        if holder is not None:
            self._has_opened.set_result(None)

    def on_event(self, event: Event) -> None:
        conversation = self.conversation
        conversation.board.on_event(event)
        if event.kind != "reasoning" or self._reasoning is None:  # The clock runs on while a model thinks.
            self._last_event = time.monotonic()
        if event.kind in ("tool_start", "tool_end") and not self._track_tool(event):
            return
        if event.kind in ("text", "reasoning", "message"):
            if event.parent is None:  # A helper's reply is shown as the result of its call.
                self._follow_reply(event)
        elif event.kind == "say":
            conversation.add("agent", event.text)
        elif event.kind in ("left_out", "shortened"):
            conversation.add("note", event.text)
        elif _is_step(event):
            label, text = describe_event(event)
            conversation.add("step", shorten(text.strip(), _LONGEST_STEP), label=f"{event.agent} {label}")

    def _follow_reply(self, event: Event) -> None:
        conversation = self.conversation
        if event.kind == "reasoning":
            self._reasoning = self._reasoning or conversation.add("reasoning", "")
            conversation.change(self._reasoning, text=self._reasoning.text + event.text)
            return
        self._reasoning = None
        if event.kind == "text":
            self._reply = self._reply or conversation.add("agent", "", is_open=True)
            conversation.change(self._reply, text=self._reply.text + event.text)
        elif event.data["role"] == "assistant" and self._reply is not None:
            conversation.change(self._reply, is_open=False)
            self._reply = None

    def _put_to_user(self, call: ToolCall, key: str) -> _Approval:
        label = f"Run this on {self.to_confirm[call.name]}?" if call.name in self.to_confirm else "Run this?"
        entry = self.conversation.add("approval", spelled_out(call), label=label, key=key, is_open=True)
        approval = self._approvals[len(self.conversation.entries) - 1] = _Approval(entry, call.id)
        return approval

    async def _show_decision(self, approval: _Approval) -> None:
        """This is stored before the tool starts, or after a crash the chat would say that it had not run."""
        decision = approval.decision.result()
        mark = f"declined: {decision.reason}" if isinstance(decision, Decline) else "approved"
        self.conversation.change(approval.entry, is_open=False, mark=mark.removesuffix(": "))
        await self._store.save(self.conversation)
        approval.is_shown.set_result(None)

    def _track_tool(self, event: Event) -> bool:
        """Note a tool's start or end. Return whether it is a step to show, which a declined call is not."""
        self._running_tools += 1 if event.kind == "tool_start" else -1
        for approval in self._approvals.values():
            # The id of a helper's call has a prefix in an approval, and none in an event.
            if not approval.has_ended and f".{approval.call_id}".endswith(f".{event.data['id']}"):
                approval.has_started, approval.has_ended = True, event.kind == "tool_end"
                return not approval.entry.mark.startswith("declined")
        return True

    async def _wait_for(self, future: asyncio.Future[None]) -> None:
        await asyncio.wait([future, self.ended], return_when=asyncio.FIRST_COMPLETED)

    async def _run_system(self, text: str, afresh: bool) -> Outcome:
        _current.set(weakref.ref(self))
        with recording(explain=self._systems.explain) as self._recorder:
            self._recorder.log = self.conversation.board
            return await self._systems.run(self.conversation, text, self, afresh=afresh)

    async def _save_until_done(self) -> None:
        first = len(self.conversation.entries)
        while True:
            await asyncio.wait([self._work], timeout=_SAVE_SECONDS)
            record = None if self._recorder is None else self._recorder.record()
            if record is not None:
                self.conversation.spent = self._spent_before.plus(record)
            if is_done := self._work.done():
                self._end(self.conversation.entries[first:])
                if record is not None and record.calls:
                    label = f"{Spending().plus(record)}, {record.seconds:.1f} s"
                    self.conversation.add("record", str(record), label=label)
            try:
                await self._store.save(self.conversation)
            except AgencyError as error:
                if is_done:
                    self.conversation.add("error", f"This run could not be stored. {error}")
            if is_done:
                return

    def _end(self, entries: list[Entry]) -> None:
        conversation = self.conversation
        conversation.updated = time.time()
        still_waits = self._stopped_as == "interrupted" and conversation.system == "Agent"
        for approval in self._approvals.values():
            if approval.entry.mark == "approved" and not (approval.has_started or still_waits):
                conversation.change(approval.entry, mark="approved, but not run")
        if self._work.cancelled():
            if self._stopped_as == "interrupted":
                conversation.interrupt()
            else:
                conversation.end_run("cancelled")
                if conversation.system == "Task loop":
                    conversation.add_stop("note", "Cancelled.", "Go on")
                else:
                    conversation.add("note", "Cancelled.")
        elif isinstance(error := self._work.exception(), StepLimitError):
            conversation.end_run("step limit")
            conversation.add_stop("note", "It has taken all the steps that one turn may take.", "Go on")
        elif error is not None:
            is_expected = isinstance(error, AgencyError | ValueError | OSError)
            if not is_expected:
                logger.error("A run failed.", exc_info=error)
            conversation.end_run("failed")
            if isinstance(error, OutputError) and error.text.strip():
                self._show_broken_reply(error.text, [e for e in entries if e.kind == "agent"])
            conversation.add_stop("error", str(error) if is_expected else repr(error), "Try again")
        else:
            self._show_outcome(self._work.result(), [e.text for e in entries if e.kind == "agent"])

    def _show_broken_reply(self, text: str, said: list[Entry]) -> None:
        if said and said[-1].text == text:  # It was streamed.
            self.conversation.change(said[-1], mark="failed")
        else:
            self.conversation.add("agent", text, mark="failed")

    def _show_outcome(self, outcome: Outcome, said: list[str]) -> None:
        conversation, reason = self.conversation, outcome.stop.replace("_", " ")
        if not outcome.answer.strip():
            if outcome.stop == "done":
                conversation.add("note", "The reply was empty.")
        elif outcome.answer not in said:  # A stream, or a program, may have said it already.
            conversation.add("agent", outcome.answer)
        if (reply := unusable_reply(outcome)).strip():
            conversation.add("step", reply, label="The model's last reply")
        conversation.end_run(reason)
        if isinstance(outcome, TaskOutcome) and outcome.is_stored:
            text = "This answer is stored from an earlier run."
            conversation.add("note", text, label=RUN_AFRESH, is_open=True)
        elif outcome.stop == "step_limit" and conversation.system != "Program":  # A program keeps no place.
            conversation.add("note", "Stopped: step limit.", label="Go on", is_open=True)
        elif outcome.stop != "done":
            conversation.add("note", f"Stopped: {reason}. {outcome.events[-1].text}".strip())
