"""What one turn knows, and what an agent keeps from one turn to the next."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, Self

from agency._metering.recorder import Recorder, current_recorder
from agency._metering.tracing import Tracer, find_tracer
from agency._turn.reporting import EventQueue, text_writer
from agency._util.loops import call_and_await, restore
from agency.client import Delta, Reply, Sink, Usage, as_specs
from agency.config import Config
from agency.events import Event
from agency.messages import Message

_NO_USAGE = Usage()


class AgentState:
    """The part of an agent that its turns change."""

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self.messages = checked_messages(messages)
        self.usage = _NO_USAGE
        self.last_reply: Reply | None = None
        self.last_recorder: Recorder | None = None
        self.events = EventQueue()

    def add(self, config: Config, *messages: Message) -> None:
        """Add messages to the history, and report them."""
        self.messages += messages
        for message in messages:
            self.events.message_added(config, message)


class Turn:
    """One `respond`, or a system's run or tool call. Code in its `with` block finds it as `current_turn`.

    Attributes:
        config: The agent's options, with this turn's overrides.
        tool_specs: What each of its requests says of its tools.
        state: The agent's history, usage and queued events.
        caller: The turn that this one runs inside, as a helper does.
        recorder: Collects its attempts and tool calls, and those of the turns inside it.
        tracer: That of a `Traced` in its stack, else its caller's, else None.
    """

    def __init__(self, config: Config, state: AgentState) -> None:
        self.config = config
        self.tool_specs = as_specs(config.tools)
        self.state = state
        self.caller = current_turn.get()
        self.recorder = Recorder(agent=config.name)
        self.tracer: Tracer | None = find_tracer(config.client) or (
            self.caller.tracer if self.caller else None
        )

    def __enter__(self) -> Self:
        self._token = current_turn.set(self)
        self.recorder.__enter__()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.recorder.__exit__()
        restore(current_turn, self._token)
        # A task that outlives this turn still refers to it, and must not keep a chain of callers in memory.
        del self._token
        self.caller = None

    def span(self) -> AbstractContextManager[object]:
        return nullcontext() if self.tracer is None else self.tracer.agent_span(self.config)

    async def emit(self, kind: str, text: str, data: Mapping[str, Any] | None = None) -> None:
        if self.config.on_event is not None:
            await call_and_await(
                self.config.on_event, Event(kind, agent=self.config.name, text=text, data=data or {})
            )

    def sink(self) -> Sink | None:
        """Return where a reply's pieces should go, or None if nobody is listening."""
        config = self.config
        if config.stream is None and config.on_event is None:
            return None
        write = None if config.stream is None else text_writer(config.stream)

        async def sink(delta: Delta) -> None:
            # This runs inside the client. A call that a handler makes is the turn's, and not that client's.
            token = current_recorder.set(self.recorder)
            try:
                if delta.reasoning:
                    await self.emit("reasoning", delta.reasoning)
                if delta.text and write is not None:
                    await call_and_await(write, delta.text)
                if delta.text and config.on_event is not None:
                    await self.emit("text", delta.text)
            finally:
                restore(current_recorder, token)

        return sink


current_turn: ContextVar[Turn | None] = ContextVar("current_turn", default=None)


def checked_messages(messages: Iterable[Message]) -> list[Message]:
    checked = list(messages)
    for message in checked:
        if not isinstance(message, Message):
            raise TypeError(f"A history holds Message objects, not {type(message).__name__}.")
    return checked
