"""The agent: a history, some options, and the ways to take a turn. The loop itself is in `_turn/loop.py`."""

import os
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from threading import Lock
from typing import Any, TypeVar, Unpack, overload

from agency._turn.history_file import read_history, write_history
from agency._turn.loop import take_turn
from agency._turn.preview import preview_turn
from agency._turn.reporting import combine_handlers, iterate, with_parent
from agency._turn.tool_calls import DECLINED, NOT_RUN, close_calls, unanswered
from agency._turn.turn import AgentState, Turn, checked_messages, current_turn
from agency._util.loops import run_blocking
from agency.client import Client, Reply, Usage
from agency.config import Config, Options, TurnOptions, refuse_option
from agency.errors import BusyError, Paused
from agency.events import Event
from agency.messages import Attachment, Message, ToolCall
from agency.record import Preview, TurnRecord
from agency.tools.tool import Tool, as_agent_tools, as_name

T = TypeVar("T")


class Agent:
    """One conversation with a model.

    An agent takes one turn at a time. For work in parallel, `fork` it.

    Args:
        name: What events and logs call it.
        client: A provider, bare or wrapped.
        messages: The history to start from.
        conversation: An id for this conversation. The default is a random one.
        **options: See `Options`.
    """

    def __init__(
        self,
        name: str,
        *,
        client: Client,
        messages: Iterable[Message] = (),
        conversation: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        if conversation is None:
            conversation = os.urandom(16).hex()
        self._config = _with_options(Config(name=name, client=client, conversation=conversation), options)
        self._state = AgentState(messages)
        self._running = Lock()

    def __repr__(self) -> str:
        return f"<Agent {self.name!r} with {len(self._state.messages)} messages>"

    def __setattr__(self, name: str, value: object) -> None:
        refuse_option(name)
        super().__setattr__(name, value)

    @property
    def name(self) -> str:
        """The agent's name."""
        return self._config.name

    @property
    def config(self) -> Config:
        """The name, client, conversation id and options."""
        return self._config

    @property
    def messages(self) -> tuple[Message, ...]:
        """The working history. A memory may have trimmed it."""
        return tuple(self._state.messages)

    @property
    def pending(self) -> tuple[ToolCall, ...]:
        """The tool calls that a pause left unanswered."""
        return tuple(unanswered(self._state.messages))

    @property
    def last_reply(self) -> Reply | None:
        """The latest reply, with its finish reason and usage."""
        return self._state.last_reply

    @property
    def last_turn(self) -> TurnRecord | None:
        """What the latest turn did and cost, however it ended. It is None until one has ended."""
        recorder = self._state.last_recorder
        return None if recorder is None else recorder.record()

    @property
    def usage(self) -> Usage:
        """The tokens spent so far. Summaries count; cache hits do not."""
        return self._state.usage

    def listen(self, text: str, *attachments: Attachment) -> str:
        """Add a user message, and return its text."""
        self.append(Message("user", text, attachments=attachments))
        return text

    def system(self, text: str) -> str:
        """Add a system message, and return its text."""
        self.append(Message("system", text))
        return text

    def inject(self, text: str) -> str:
        """Add an assistant message, as if the model had said it, and return its text."""
        self.append(Message("assistant", text))
        return text

    def append(self, *messages: Message) -> None:
        """Add ready-made messages. Any but a tool result declines the calls that are `pending`."""
        self._check_idle()
        for message in checked_messages(messages):
            if message.role != "tool":
                close_calls(self._state, self._config, DECLINED)
            self._state.add(self._config, message)

    @overload
    async def respond(
        self,
        *,
        output: None = None,
        client: Client | None = None,
        sample: int | None = None,
        **overrides: Unpack[Options],
    ) -> str: ...

    @overload
    async def respond(
        self,
        *,
        output: type[T],
        client: Client | None = None,
        sample: int | None = None,
        **overrides: Unpack[Options],
    ) -> T: ...

    @overload
    async def respond(
        self,
        *,
        output: object,
        client: Client | None = None,
        sample: int | None = None,
        **overrides: Unpack[Options],
    ) -> Any: ...

    async def respond(
        self,
        *,
        output: object = None,
        client: Client | None = None,
        sample: int | None = None,
        **overrides: Unpack[Options],
    ) -> Any:
        """Take a turn: ask the model, run the tools that it calls until it answers, and return the text.

        A turn that fails or is cancelled leaves a valid history, so you can simply call this again.

        Args:
            output: A type, or a JSON Schema as a dict. The turn then returns a validated value of it, or
                raises `OutputError`.
            client: Replaces the agent's client for this call.
            sample: A number that tells otherwise equal requests apart in a cache.
            **overrides: Replace the agent's `Options` for this call. None unsets one.
        """
        config = _with_options(self._config, overrides, client)
        turn = Turn(config, self._state)
        if not self._running.acquire(blocking=False):
            raise self._busy()
        try:
            with turn, turn.span():
                return await take_turn(turn, output, sample, keep_trimmed="memory" not in overrides)
        except Paused:
            raise
        except BaseException:
            close_calls(self._state, config, NOT_RUN)
            raise
        finally:
            self._state.last_recorder = turn.recorder
            self._running.release()

    async def preview(
        self,
        *,
        output: object = None,
        client: Client | None = None,
        sample: int | None = None,
        **overrides: Unpack[Options],
    ) -> Preview:
        """Return what `respond`, given the same arguments, would send first.

        It needs no key, asks for no reply and leaves the agent as it is. The memory runs, and may make calls
        of its own. Tools and wrappers do not run: a call that is `pending` gets a placeholder as its result.
        """
        return await preview_turn(
            _with_options(self._config, overrides, client), self.messages, output, sample
        )

    def stream(
        self, *, output: object = None, **overrides: Unpack[TurnOptions]
    ) -> AbstractAsyncContextManager[AsyncIterator[str]]:
        """Take a turn as `async with agent.stream() as chunks: async for text in chunks`.

        It takes what `respond` takes. Leaving the block early cancels the turn.
        """
        options: dict[str, Any] = {**overrides}
        return iterate(lambda write: self.respond(output=output, **options, stream=write))

    def events(
        self, *, output: object = None, **overrides: Unpack[TurnOptions]
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """Like `stream`, but iterate over the turn's events: its text, and its tools' starts and ends too."""
        options: dict[str, Any] = {**overrides}
        handler = options.pop("on_event", self._config.on_event)
        return iterate(
            lambda write: self.respond(output=output, **options, on_event=combine_handlers(handler, write))
        )

    @overload
    def respond_sync(self, *, output: None = None, **overrides: Unpack[TurnOptions]) -> str: ...

    @overload
    def respond_sync(self, *, output: type[T], **overrides: Unpack[TurnOptions]) -> T: ...

    @overload
    def respond_sync(self, *, output: object, **overrides: Unpack[TurnOptions]) -> Any: ...

    def respond_sync(self, *, output: object = None, **overrides: Unpack[TurnOptions]) -> Any:
        """`respond`, blocking. It also works inside a running loop, as in a notebook.

        The turn runs on a private background thread, and so do your callbacks.
        """
        return run_blocking(lambda: self.respond(output=output, **overrides))

    def fork(
        self,
        name: str | None = None,
        *,
        client: Client | None = None,
        messages: Iterable[Message] | None = None,
        conversation: str | None = None,
        **overrides: Unpack[Options],
    ) -> "Agent":
        """Return an independent agent with this history and these options, a new id and zero usage.

        Each argument replaces what would be copied: `fork(messages=())` starts afresh.
        """
        options = {option: getattr(self._config, option) for option in Options.__annotations__}
        options.update(overrides)
        forked = Agent(
            self.name if name is None else name,
            client=self._config.client if client is None else client,
            messages=self._state.messages if messages is None else messages,
            conversation=conversation,
            **options,
        )
        ancestors = self._config.ancestors
        if conversation != self._config.conversation:
            ancestors = (*ancestors, (self._config.conversation, time.time())) if messages is None else ()
        if ancestors:
            forked._config = replace(forked._config, ancestors=ancestors)
        return forked

    def as_tool(self, description: str, *, name: str | None = None) -> Tool:
        """Return a tool through which another agent can ask this one.

        Each call runs on a fork, so calls run in parallel and leave this history alone. What they spend
        counts in this agent's usage and in the caller's, and the caller's `on_event` hears their events.

        Args:
            description: Tells the calling model what this agent is good for.
            name: The tool's name. The default is made from the agent's.
        """

        async def ask(message: str) -> str:
            caller = current_turn.get() or Turn(self._config, self._state)
            handler = combine_handlers(self._config.on_event, caller.config.on_event)
            helper = self.fork(on_event=with_parent(handler, caller.config.name))
            helper.listen(message)
            try:
                return await helper.respond()
            finally:
                for state in {self._state, caller.state}:
                    state.usage += helper.usage

        return Tool.from_function(ask, name=name or as_name(self.name), description=description, timeout=None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the history and the conversation id to a JSON file, atomically."""
        write_history(path, self._config.conversation, self._config.ancestors, self.messages)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replace the history and the conversation id with those that `save` wrote.

        A damaged or newer file raises `AgencyError`, and changes nothing.
        """
        self._check_idle()
        conversation, ancestors, self._state.messages = read_history(path)
        self._config = replace(self._config, conversation=conversation, ancestors=ancestors)

    def _check_idle(self) -> None:
        if self._running.locked():
            raise self._busy()

    def _busy(self) -> BusyError:
        return BusyError(
            f"Agent {self.name!r} is in the middle of a turn. Wait for it, or use fork() to work in parallel."
        )


def _with_options(config: Config, options: Mapping[str, Any], client: Client | None = None) -> Config:
    for name in options:
        if name not in Options.__annotations__:
            raise TypeError(
                f"Unknown option {name!r}. The options are {', '.join(Options.__annotations__)}; "
                "params={...} passes anything else to the provider."
            )
    if client is None and all(value is getattr(config, name) for name, value in options.items()):
        return config
    values: dict[str, Any] = vars(config) | ({} if client is None else {"client": client})
    for name, value in options.items():
        if value is None:
            del values[name]
        else:
            values[name] = as_agent_tools(value) if name == "tools" else value
    return Config(**values)
