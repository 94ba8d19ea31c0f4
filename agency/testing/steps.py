"""The steps of a script."""

import threading
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from agency._runtime.event_loops import call_and_await
from agency.client import Delta, Reply, Usage
from agency.errors import ScriptError
from agency.messages import Message, ToolCall


@dataclass(frozen=True, kw_only=True)
class Fault:
    """A way for `FakeServer` to misbehave. Make one with a class method.

    As the last item of a list, a fault strikes after the chunks before it: `["Hel", Fault.reset()]`.
    """

    kind: str
    http_status: int = 200
    code: str = ""
    message: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    body: Sequence[bytes] = ()

    @classmethod
    def status(
        cls,
        status: int,
        message: str = "Scripted failure.",
        *,
        code: str = "",
        headers: Mapping[str, str] | None = None,
    ) -> Self:
        """Answer with an HTTP error, in the format's own shape."""
        return cls(kind="status", http_status=status, code=code, message=message, headers=headers or {})

    @classmethod
    def error(cls, code: str = "overloaded_error", message: str = "Scripted failure.") -> Self:
        """Report an error inside a 200."""
        return cls(kind="error", code=code, message=message)

    @classmethod
    def reset(cls) -> Self:
        """Drop the connection."""
        return cls(kind="reset")

    @classmethod
    def cut(cls) -> Self:
        """End the body cleanly, but before the reply is finished."""
        return cls(kind="cut")

    @classmethod
    def stall(cls) -> Self:
        """Go silent until the client leaves."""
        return cls(kind="stall")

    @classmethod
    def pings(cls) -> Self:
        """Send nothing but keep-alives, every 20 ms, until the client leaves."""
        return cls(kind="pings")

    @classmethod
    def expired(cls) -> Self:
        """Leave a batch's line unanswered until the batch expires."""
        return cls(kind="expired")

    @classmethod
    def raw(cls, *body: bytes, content_type: str = "text/event-stream", status: int = 200) -> Self:
        """Send exactly these bytes, each argument as a write of its own."""
        return cls(kind="raw", http_status=status, body=body, headers={"Content-Type": content_type})


@dataclass(frozen=True)
class ScriptedAnswer:
    """What one step does: stream `deltas`, then either fail or give `reply`."""

    deltas: list[Delta]
    reply: Reply
    failure: BaseException | Fault | None


class Script:
    def __init__(self, steps: Sequence[Any], default: Any, usage: Usage) -> None:
        self.remaining = deque(steps)
        self._default = default
        self._usage = usage
        self._lock = threading.Lock()
        self._played = 0

    async def next(self, request: object) -> ScriptedAnswer:
        with self._lock:
            self._played += 1
            if not self.remaining and self._default is None:
                raise ScriptError(f"The script has run out: there is no step for request {self._played}.")
            step = self.remaining.popleft() if self.remaining else self._default
        if callable(step) and not isinstance(step, type):
            try:
                step = await call_and_await(step, request)
            except AssertionError as error:
                raise ScriptError(*error.args) from error
        if isinstance(step, Reply):
            deltas = [Delta(reasoning=step.message.reasoning or ""), Delta(step.message.text)]
            return ScriptedAnswer([delta for delta in deltas if delta != Delta()], step, None)
        return self._answer_from(step if isinstance(step, list | tuple) else [step])

    def _answer_from(self, items: Sequence[Any]) -> ScriptedAnswer:
        deltas: list[Delta] = []
        calls: list[ToolCall] = []
        failure: BaseException | Fault | None = None
        for item in items:
            if isinstance(item, type) and issubclass(item, BaseException):
                item = item()
            if isinstance(item, str | Delta):
                deltas.append(Delta(item) if isinstance(item, str) else item)
            elif isinstance(item, ToolCall):
                calls.append(item)
            elif isinstance(item, BaseException | Fault):
                failure = item
                break
            else:
                raise TypeError(f"A script cannot play {item!r}.")
        message = Message(
            "assistant",
            "".join(delta.text for delta in deltas),
            reasoning="".join(delta.reasoning for delta in deltas),
            tool_calls=calls,
        )
        return ScriptedAnswer(
            deltas, Reply(message, finish="tool_calls" if calls else "stop", usage=self._usage), failure
        )
