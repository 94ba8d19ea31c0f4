"""All of the page's conversations, and the runs that are under way in them."""

import argparse
import asyncio
import shutil
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from agency import Agent, Decline, Tool
from agency._runtime.threads import in_thread
from agency._util.text import one_line
from agency.cli._mcp import open_mcp_tools
from agency.cli._own_agent import open_agent
from agency.cli._tools import RESERVED_NAMES, tool_names
from agency.cli._web.attachments import Upload, with_files
from agency.cli._web.conversation import RUN_AFRESH, Conversation
from agency.cli._web.histories import Histories, images_of
from agency.cli._web.migration import migrate
from agency.cli._web.run import Run
from agency.cli._web.store import Listed, Store
from agency.cli._web.systems import Systems

_LONGEST_TITLE = 80
_MOST_IDLE = 4  # Conversations that stay in memory with no run, since a page may be polling them.


class NotFound(LookupError):
    """The page asked for something that is gone."""


class Chats:
    def __init__(self, store: Store, systems: Systems) -> None:
        self.systems = systems
        self._store = store
        self._loaded: dict[str, Conversation] = {}  # The least recently used first.
        self._runs: dict[str, Run] = {}
        self._lock = asyncio.Lock()  # Held while a conversation is loaded, given a run or deleted.

    @property
    def runs(self) -> dict[str, Run]:
        """The runs that are under way, by their conversation's id."""
        return {id: run for id, run in self._runs.items() if run.conversation.is_running}

    async def latest(self, limit: int) -> list[Listed]:
        """Return all the running conversations, and then the other latest ones, the newest first."""
        stored, runs = await self._store.latest(limit), self.runs
        running = [run.conversation for run in reversed(runs.values())]
        listed = [Listed(each.id, each.system, each.title, each.updated) for each in running]
        return listed + [each for each in stored if each.id not in runs]

    async def find(self, id: str) -> Conversation | None:
        if id in self._loaded:
            self._loaded[id] = self._loaded.pop(id)
            return self._loaded[id]
        if not await self._store.has(id):
            return None
        async with self._lock:
            return await self._load(id)

    async def find_or_blank(self, id: str) -> Conversation:
        """The panels are also shown beside a conversation that has not begun."""
        return await self.find(id) or Conversation("new", "Agent", "")

    async def send(self, id: str, key: str, text: str, files: Sequence[Upload], system: str | None) -> None:
        """Start a run, or give the text to the current run. With `system`, the conversation may be new."""
        if not (text.strip() or files):
            raise ValueError("There is nothing to send.")
        async with self._lock:
            conversation = await self._load(id)
            if conversation is None and system is not None:
                conversation = Conversation(id, system, one_line(text or files[0].name)[:_LONGEST_TITLE])
            conversation = _found(conversation)
            if any(entry.kind == "you" and entry.key == key for entry in conversation.entries):
                return  # The page has sent the message again.
            if run := self.runs.get(id):
                await run.wait_until_steerable()
            if run := self.runs.get(id):
                if files:
                    raise ValueError("Files can be attached once this run has ended.")
                await run.give(text, key)
            else:
                await self._begin(conversation, key, text, files)
            await self._store.save(conversation)

    async def go_on(self, id: str, number: int) -> None:
        """Press the button of this entry, unless it has been used or is outdated."""
        async with self._lock:
            conversation = _found(await self._load(id))
            for entry in conversation.entries[number : number + 1]:
                if entry.is_open and entry.is_offer:
                    self._start(conversation, _text_to_go_on(conversation), afresh=entry.label == RUN_AFRESH)
                    await self._store.save(conversation)

    async def decide(self, id: str, number: int, decision: bool | Decline) -> None:
        """Approve or decline the call in this entry. To repeat a decision is no error."""
        async with self._lock:
            conversation = _found(await self._load(id))
            if not 0 <= number < len(conversation.entries) or conversation.entries[number].kind != "approval":
                raise NotFound("There is no such call.")
            entry = conversation.entries[number]
            # The plain agent's call goes on waiting after a restart, when it has no run.
            run = (self.runs.get(id) or self._start(conversation, "")) if entry.is_open else None
        if run is not None:
            await run.decide(number, decision)
        if not entry.mark.startswith("approved" if decision else "declined"):
            raise ValueError(f"That call is no longer waiting. It was {entry.mark}.")

    async def delete(self, id: str) -> None:
        if run := self._runs.get(id):  # Its tool may take long to end, and the lock holds up every chat.
            await run.stop("cancelled")
        async with self._lock:
            conversation = _found(await self._load(id))
            if run := self._runs.pop(id, None):  # Another tab may have started this one meanwhile.
                await run.stop("cancelled")
            await self.systems.erase_history(id)
            await self._store.delete(id)
            del self._loaded[id]
            await in_thread(lambda: shutil.rmtree(self.systems.folder_of(conversation), ignore_errors=True))

    async def aclose(self) -> None:
        await asyncio.gather(*(run.stop("interrupted") for run in list(self._runs.values())))

    async def _begin(self, conversation: Conversation, key: str, text: str, files: Sequence[Upload]) -> None:
        message = await in_thread(lambda: with_files(text, files, conversation, self.systems))
        if conversation.system == "Agent":  # A message that the chat shows must be sure to reach the model.
            await self.systems.store_message(conversation, key, message)
        conversation.close_entries("cancelled")
        names = ", ".join(file.name for file in files)
        conversation.add("you", text, key=key, label=names, images=len(images_of(message)))
        self._loaded[conversation.id] = conversation
        conversation.request = "" if conversation.system == "Agent" else message.text
        self._start(conversation, message.text)

    def _start(self, conversation: Conversation, text: str, *, afresh: bool = False) -> Run:
        conversation.updated = time.time()
        for entry in conversation.entries:
            if entry.is_open and entry.is_offer:
                conversation.change(entry, is_open=False)
        self._runs[conversation.id] = run = Run(conversation, text, self.systems, self._store, afresh=afresh)
        run.ended.add_done_callback(lambda _: self._forget(run))
        return run

    def _forget(self, run: Run) -> None:
        if self._runs.get(run.conversation.id) is run:  # A new run may have begun as this one was stored.
            del self._runs[run.conversation.id]

    async def _load(self, id: str) -> Conversation | None:
        """Return a conversation from memory or from the store, and let go of the oldest idle ones."""
        idle = [each for each in self._loaded.values() if each.id != id and each.id not in self._runs]
        for each in idle[:-_MOST_IDLE]:
            if self._store.forget(each):
                del self._loaded[each.id]
        if id not in self._loaded and (conversation := await self._store.load(id)):
            self._loaded[id] = conversation
            if conversation.is_running:
                conversation.interrupt()
                await self._store.save(conversation)
        return self._loaded.get(id)


@asynccontextmanager
async def open_chats(arguments: argparse.Namespace, folder: Path) -> AsyncIterator[Chats]:
    """Give the conversations in a folder that no other server is using."""
    path = folder / "conversations.db"
    histories = Histories(path)
    async with (
        open_agent("agent", arguments, adds_tools=bool(tool_names(arguments) or arguments.mcp)) as agent,
        open_mcp_tools(arguments, [*RESERVED_NAMES, *_own_tool_names(agent)]) as served,
        histories.conversations,
    ):
        systems = Systems(arguments, agent, folder, histories, served)
        await systems.check_sizes()
        await migrate(path, histories, agent)
        async with aclosing(Store(path)) as store:
            await histories.end_leases()
            yield Chats(store, systems)


def _own_tool_names(agent: Agent) -> list[str]:
    return [tool.name for tool in agent.config.tools if isinstance(tool, Tool)]


def _text_to_go_on(conversation: Conversation) -> str:
    """The task loop resumes only the very same objective. The other systems remember what they have done."""
    if conversation.system in ("Agent", "Task loop"):
        return conversation.request
    return f"Go on with this from where you stopped, and repeat nothing that is done: {conversation.request}"


def _found(conversation: Conversation | None) -> Conversation:
    if conversation is None:
        raise NotFound("There is no such conversation. It may have been deleted.")
    return conversation
