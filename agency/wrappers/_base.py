"""What every wrapper has in common."""

from dataclasses import replace
from typing import Self

from agency._metering.backend import RecordsOwnAttempts, layers, refuse_client_in_workflow
from agency._util.checks import check_client
from agency.client import Client, Delta, Request
from agency.errors import IncompleteReplyError, TransientError


class Wrapper(RecordsOwnAttempts):
    def __init__(self, client: Client) -> None:
        refuse_client_in_workflow(self)
        check_client(type(self).__name__, client)
        self.client = client

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.client!r})"

    async def aclose(self) -> None:
        """Free the connections of this wrapper and what it holds. Calls, now or later, still work."""
        await close(self.client)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


async def close(resource: object) -> None:
    """Close a client or a store. A user's wrapper with no `aclose` is passed through."""
    for layer in layers(resource):
        if layer is not resource and not hasattr(layer, "complete"):
            return  # Some other library's client, which may not survive being closed.
        if hasattr(layer, "aclose"):
            await layer.aclose()
            return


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
