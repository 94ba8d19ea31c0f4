"""A limit on the calls of a tool that run at once. A batch's replies can wake thousands of turns together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar

from agency._runtime.event_loops import restore
from agency._runtime.open_files import most_at_once
from agency._runtime.semaphore import FairSemaphore
from agency._runtime.workflows import in_workflow

# A worker process takes four or five descriptors, and a provider's connections may take half of them all.
_OPEN_FILES_PER_SLOT = 16

# How many slots, of any tool, the calls around the running code hold.
_depth: ContextVar[int] = ContextVar("depth", default=0)


class ConcurrencyLimit:
    """Lets up to `most` calls run at once, or fewer if the process may open few files. The others wait.

    A model's code keeps its slot while it calls a function, and that function may run code too. So each depth
    of such calls has slots of its own: a call then waits only for deeper calls, which rules out a deadlock.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._by_depth: dict[int, FairSemaphore] = {}

    @property
    def count(self) -> int:
        return most_at_once(self._most, files_each=_OPEN_FILES_PER_SLOT)

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        if in_workflow():  # A workflow cannot wait for other threads. The tool itself refuses to run there.
            yield
            return
        depth = _depth.get()
        slots = self._by_depth.get(depth) or self._by_depth.setdefault(depth, FairSemaphore(self.count))
        async with slots:
            token = _depth.set(depth + 1)
            try:
                yield
            finally:
                restore(_depth, token)
