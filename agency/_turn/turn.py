"""What one turn knows."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

from agency._calls.backend import agent_span, describe
from agency._calls.recorder import Recorder, new_label
from agency._calls.scope import current_scope, in_this_scope, recorded
from agency._calls.tracing import Tracer
from agency._runtime.event_loops import call_and_await
from agency._turn.output.answer import Answer
from agency._turn.reporting import distinct, text_writer
from agency._turn.state import AgentState
from agency.client import Delta, Sink, as_specs
from agency.config import Approve, Config, Decision
from agency.events import Event


class Turn:
    """One `respond`, or a tool call that a system or a model's code makes. Its `with` block is recorded.

    Attributes:
        first: The agent's options, with this turn's overrides.
        config: The options of the agent in charge. They are `first`, unless a handoff has been made.
        tool_specs: What its requests say of its tools. If it defers any, each step works that out instead.
        state: The agent's history, usage and queued events.
        wanted: The type and the check that the answer must satisfy. It is None if any text will do.
        sample: The `sample` of its requests.
        recorder: Collects its attempts and tool calls, and those of the turns inside it.
        tracer: That of a `Traced` in its stack, else that of the scope.
        checkpoint: Has the application save the outermost agent. It is None if nobody saves.
        shared_approvers: In a helper, the `approve` functions of the callers that see its calls.
        id_prefix: In a helper or in code, what goes before the ids that `approve` sees.
        decisions: Those that have yet to be acted on, by such ids. The turns inside its calls share the dict.
    """

    def __init__(
        self, config: Config, state: AgentState, wanted: Answer | None = None, sample: int | None = None
    ) -> None:
        self.first = config
        self.state = state
        self.wanted = wanted
        self.sample = sample
        self.tracer: Tracer | None = current_scope().tracer
        self.recorder = Recorder()
        self.checkpoint: Callable[[], Awaitable[None]] | None = None
        self.shared_approvers: Sequence[Approve] = ()
        self.id_prefix = ""
        self.decisions: dict[str, Decision] = {}
        self.put_in_charge(config)

    def __enter__(self) -> Self:
        self.recorder.label = new_label(self.first, len(self.state.messages))
        # A turn that a tool takes is no part of the call to that tool.
        self._entered = recorded(self.recorder, tracer=self.tracer, caller=None)
        self._entered.__enter__()
        return self

    def __exit__(self, *exc_info: Any) -> None:
        self._entered.__exit__(*exc_info)
        # A task that outlives this turn still refers to it, and must not keep a chain of callers in memory.
        del self._entered
        self.checkpoint = self.wanted = None

    @property
    def is_inside_a_call(self) -> bool:
        return bool(self.id_prefix)

    def put_in_charge(self, config: Config) -> None:
        self.config = config
        defers_tools = bool(config.tools) and any(getattr(t, "deferred", False) for t in config.tools)
        self.tool_specs = () if defers_tools else as_specs(config.tools)
        self.recorder.agent = config.name
        self._stack = describe(config.client)
        self.tracer = self._stack.tracer or self.tracer

    def approvers(self) -> list[Approve]:
        """Return the functions that must all agree to a call, each once, outermost first."""
        return distinct(*self.shared_approvers, self.first.approve, self.config.approve)

    def span(self) -> AbstractContextManager[object]:
        return agent_span(self.tracer, self.config, self._stack.backend)

    async def emit(self, kind: str, text: str, data: Mapping[str, Any] | None = None) -> None:
        if self.config.on_event is not None:
            await call_and_await(
                self.config.on_event, Event(kind, agent=self.config.name, text=text, data=data or {})
            )

    def sink(self) -> Sink | None:
        """Return where a reply's pieces should go, or None if nobody is listening."""
        config = self.config
        write = None if config.stream is None or config.stream is False else text_writer(config.stream)
        if write is None and config.on_event is None:
            return None

        async def sink(delta: Delta) -> None:
            if delta.reasoning:
                await self.emit("reasoning", delta.reasoning)
            if delta.text and write is not None:
                await call_and_await(write, delta.text)
            if delta.text and config.on_event is not None:
                await self.emit("text", delta.text)

        return in_this_scope(sink)
