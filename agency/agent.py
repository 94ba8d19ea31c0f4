"""The agent: a history, some options, and the one loop that asks a model for the next message."""

import logging
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from threading import Lock
from typing import Any, Unpack

from agency._loops import run_blocking
from agency._reporting import Reporter, iterate_text
from agency._saved import read_history, write_history
from agency.client import Client, Metered, Reply, Request, Usage
from agency.config import Config, Options
from agency.errors import BusyError, RequestError
from agency.messages import Attachment, Message

logger = logging.getLogger(__name__)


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
        self._messages = _checked(messages)
        self._last_reply: Reply | None = None
        self._usage = Usage()
        self._reporter = Reporter()
        self._turn = Lock()

    def __repr__(self) -> str:
        return f"<Agent {self.name!r} with {len(self._messages)} messages>"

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
        return tuple(self._messages)

    @property
    def last_reply(self) -> Reply | None:
        """The latest reply, with its finish reason and usage."""
        return self._last_reply

    @property
    def usage(self) -> Usage:
        """The tokens spent so far. Summaries count; cache hits do not."""
        return self._usage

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
        """Add ready-made messages."""
        self._check_idle()
        for message in _checked(messages):
            self._add(message, self._config)

    async def respond(
        self, *, client: Client | None = None, sample: int | None = None, **overrides: Unpack[Options]
    ) -> str:
        """Take a turn, and return the reply's text.

        A turn that fails or is cancelled leaves a valid history, so you can simply call this again.

        Args:
            client: Replaces the agent's client for this call.
            sample: A number that tells otherwise equal requests apart in a cache.
            **overrides: Replace the agent's `Options` for this call. None unsets one.
        """
        config = _with_options(self._config, overrides, client)
        if not self._turn.acquire(blocking=False):
            raise self._busy()
        try:
            await self._reporter.flush()
            reply = await self._ask(config, sample, keep_trimmed="memory" not in overrides)
            return reply.message.text
        finally:
            self._turn.release()

    async def _ask(self, config: Config, sample: int | None, *, keep_trimmed: bool) -> Reply:
        client = Metered(config.client, self._spend)
        messages = self._messages
        if config.memory is not None:
            messages = _checked(await config.memory(self.messages, replace(config, client=client)))
        if not messages:
            raise RequestError(f"Agent {self.name!r} has an empty history. Call listen() before respond().")
        request = Request(
            model=config.model,
            messages=messages,
            max_tokens=config.max_tokens,
            temperature=config.temperature,
            stop=config.stop,
            params=config.params,
            sample=sample,
            sink=self._reporter.sink(config),
        )
        reply = self._last_reply = await client.complete(request)
        if reply.finish == "length":
            logger.warning("The reply of %r was cut at the token limit (max_tokens).", self.name)
        elif reply.finish == "refusal":
            logger.warning("The model refused to answer %r.", self.name)
        if keep_trimmed:
            self._messages = messages
        self._add(reply.message, config)
        await self._reporter.flush()
        return reply

    def stream(self, **overrides: Any) -> AbstractAsyncContextManager[AsyncIterator[str]]:
        """Take a turn as `async with agent.stream() as chunks: async for text in chunks`.

        It takes what `respond` takes. Leaving the block early cancels the turn.
        """
        return iterate_text(lambda write: self.respond(**overrides, stream=write))

    def respond_sync(self, **overrides: Any) -> Any:
        """`respond`, blocking. It also works inside a running loop, as in a notebook.

        The turn runs on a private background thread, and so do your callbacks.
        """
        return run_blocking(lambda: self.respond(**overrides))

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
        return Agent(
            self.name if name is None else name,
            client=self._config.client if client is None else client,
            messages=self._messages if messages is None else messages,
            conversation=conversation,
            **options,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the history and the conversation id to a JSON file, atomically."""
        write_history(path, self._config.conversation, self.messages)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replace the history and the conversation id with those that `save` wrote.

        A damaged or newer file raises `AgencyError`, and changes nothing.
        """
        self._check_idle()
        conversation, self._messages = read_history(path)
        self._config = replace(self._config, conversation=conversation)

    def _add(self, message: Message, config: Config) -> None:
        self._messages.append(message)
        self._reporter.added(config, message)

    def _spend(self, usage: Usage) -> None:
        self._usage += usage

    def _check_idle(self) -> None:
        if self._turn.locked():
            raise self._busy()

    def _busy(self) -> BusyError:
        return BusyError(
            f"Agent {self.name!r} is in the middle of a turn. Wait for it, or use fork() to work in parallel."
        )


def _with_options(config: Config, options: Mapping[str, Any], client: Client | None = None) -> Config:
    if not options and client is None:
        return config
    values: dict[str, Any] = vars(config) | ({} if client is None else {"client": client})
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise TypeError(
                f"Unknown option {name!r}. The options are {', '.join(Options.__annotations__)}; "
                "params={...} passes anything else to the provider."
            )
        if value is None:
            del values[name]
        else:
            values[name] = value
    return Config(**values)


def _checked(messages: Iterable[Message]) -> list[Message]:
    checked = list(messages)
    for message in checked:
        if not isinstance(message, Message):
            raise TypeError(f"A history holds Message objects, not {type(message).__name__}.")
    return checked
