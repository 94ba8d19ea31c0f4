"""Watching what a client streams to a request's sink."""

from dataclasses import replace

from agency.client import Delta, Request
from agency.errors import IncompleteReplyError, TransientError


def noting_deltas(request: Request, deltas: list[Delta]) -> Request:
    """Return the request with a sink that also keeps the pieces of the latest attempt in `deltas`."""
    sink, restart = request.sink, request.restart
    if sink is None:
        return request

    async def noting_sink(delta: Delta) -> None:
        deltas.append(delta)
        await sink(delta)

    def noting_restart() -> None:
        deltas.clear()
        if restart is not None:
            restart()

    return replace(request, sink=noting_sink, restart=restart and noting_restart)


def joined(deltas: list[Delta]) -> Delta:
    return Delta("".join(each.text for each in deltas), reasoning="".join(each.reasoning for each in deltas))


class SinkTracker:
    """Watches what reaches the caller's sink over several attempts at one request.

    Once text has been delivered there must be no further attempt, unless the request has a `restart`.
    Reasoning does not rule one out, but only the first attempt's is passed on.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        self._pieces: list[str] = []
        self._has_reasoning = False

    @property
    def has_text(self) -> bool:
        return bool(self._pieces)

    def next_request(self) -> Request:
        """Return the request to send for the next attempt."""
        sink = self._request.sink
        if sink is None:
            return self._request
        if self._request.restart is not None:
            self._request.restart()
            return self._request
        mute_reasoning = self._has_reasoning

        async def watch(delta: Delta) -> None:
            if delta.text:
                self._pieces.append(delta.text)
            if delta.reasoning:
                self._has_reasoning = True
                if mute_reasoning:
                    delta = Delta(delta.text)
            if delta.text or delta.reasoning:
                await sink(delta)

        return replace(self._request, sink=watch)

    def incomplete(self, error: TransientError) -> IncompleteReplyError:
        """Return the error for an attempt that failed after delivering text."""
        return IncompleteReplyError(str(error), partial="".join(self._pieces), retry_after=error.retry_after)
