"""The agent: a history, some options, and the ways to take a turn. The loop itself is in `_turn/loop.py`."""

import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, Unpack, overload

from agency._calls.scope import current_scope
from agency._runtime.event_loops import run_blocking
from agency._runtime.workflows import new_id, unix_time
from agency._turn.loop import take_turn
from agency._turn.output.answer import Answer, wanted_answer
from agency._turn.preview import preview_turn
from agency._turn.question import WHOLE_HISTORY
from agency._turn.reporting import combine_handlers, iterate
from agency._turn.saving import Ancestors, Checkpoints, read_history, write_history
from agency._turn.state import AgentState, checked_messages
from agency._turn.teams.handoffs import Team, check_names
from agency._turn.teams.helpers import Helper, helper_options, run_as_helper
from agency._turn.teams.inside import RunningCall
from agency._turn.teams.progress import active_agent, awaiting, decisions_for_turn, is_mid_turn, unanswered
from agency._turn.transcript import Transcript
from agency._turn.turn import Turn
from agency.client import Client, Reply, Usage
from agency.config import Config, Decision, Options, TurnOptions, refuse_option
from agency.events import Event
from agency.messages import Attachment, Message, ToolCall
from agency.record import Preview, TurnRecord
from agency.tools.handoff import Handoff
from agency.tools.tool import Tool, as_agent_tools, as_name

T = TypeVar("T")

_EARLIEST_SOURCES = 15  # A fork names these and the latest, so that a long chain of forks does not grow.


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
            conversation = new_id()
        self._config = _with_options(Config(name=name, client=client, conversation=conversation), options)
        self._state = AgentState(messages)

    def __repr__(self) -> str:
        return f"<Agent {self.name!r} with {len(self.messages)} messages>"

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
        return self._state.history()

    @property
    def pending(self) -> tuple[ToolCall, ...]:
        """The tool calls that a pause left unanswered."""
        return tuple(unanswered(self._state.messages))

    @property
    def awaiting(self) -> tuple[ToolCall, ...]:
        """The calls that wait for a decision, in helpers and code too, with the values they would get."""
        return tuple(awaiting(self._state.messages))

    @property
    def unfinished(self) -> bool:
        """Whether the history ends in the middle of a turn, so that `respond` would go on with it."""
        return is_mid_turn(self.messages)

    @property
    def active(self) -> str:
        """The name of the agent in charge: this one's, unless a handoff has been made."""
        return active_agent(self._state.messages) or self.name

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
        """Add ready-made messages. Any message but a tool result declines the calls that are `pending`."""
        self._state.check_idle(self.name)
        for message in checked_messages(messages):
            self._state.append(self._config, message)
        self._state.save_soon()

    def steer(self, text: str) -> str:
        """Add a user message to a turn that is under way, from any task or thread, and return its text.

        The message joins the history before the turn's next request, and the turn does not end until the
        model has read it. On an idle agent this works as `listen` does, except that no waiting call is
        declined: the message joins after the results of those calls.
        """
        self._state.steer(self._config, text)
        self._state.save_soon()
        return text

    @overload
    async def respond(self, *, output: None = None, **overrides: Unpack[TurnOptions]) -> str: ...

    @overload
    async def respond(self, *, output: type[T], **overrides: Unpack[TurnOptions]) -> T: ...

    @overload
    async def respond(self, *, output: object, **overrides: Unpack[TurnOptions]) -> Any: ...

    async def respond(
        self,
        *,
        output: object = None,
        check: Callable[[Any], object] | None = None,
        on_partial: Callable[[Any], object] | None = None,
        decisions: Mapping[str, Decision] | None = None,
        client: Client | None = None,
        sample: int | None = None,
        **overrides: Unpack[Options],
    ) -> Any:
        """Take a turn: ask the model, run the tools that it calls until it answers, and return the text.

        A turn that fails or is cancelled leaves a valid history, so you can simply call this again. A reply
        that is cut, refused or filtered, or that has a tool call in its text, raises `OutputError`.

        Args:
            output: A type, or a JSON Schema as a dict. The turn then returns a validated value of it, or
                raises `OutputError`.
            check: A sync or async callable that sees the text or the value first. None or True accepts it. If
                it raises `ValueError`, or returns False, a `Decline` or a complaint, the model answers again.
            on_partial: A sync or async callable that gets the `output` so far, as unchecked JSON data.
            decisions: By the id of a call in `awaiting`: True, False, a `Decline`, or the call with other
                arguments. Decisions are kept until every call has one. Any other id raises `ValueError`.
            client: Replaces the agent's client for this call.
            sample: A number that tells otherwise equal requests apart in a cache.
            **overrides: Replace the agent's `Options` for this call. None unsets an option.
        """
        wanted = wanted_answer(output, check, on_partial)
        turn, team = self._new_turn(self._state, client, overrides, wanted, sample)
        self._state.check_idle(self.name)
        turn.decisions = decisions_for_turn(self._state.messages, decisions)
        if turn.config.checkpoint is not None or self._state.keeper is not None:
            turn.checkpoint = Checkpoints(self._state.keeper, turn.config.checkpoint, self).take
        return await take_turn(turn, team)

    async def preview(
        self,
        *,
        output: object = None,
        check: Callable[[Any], object] | None = None,
        on_partial: Callable[[Any], object] | None = None,
        decisions: Mapping[str, Decision] | None = None,
        client: Client | None = None,
        sample: int | None = None,
        **overrides: Unpack[Options],
    ) -> Preview:
        """Return what `respond`, given the same arguments, would send first.

        It needs no key, asks for no reply and leaves the agent as it is. The memory runs, and may make calls
        of its own. Tools and wrappers do not run: a call that is `pending` gets a placeholder as its result.
        """
        wanted = wanted_answer(output, check, on_partial)
        turn, team = self._new_turn(AgentState(self.messages), client, overrides, wanted, sample)
        decisions_for_turn(turn.state.messages, decisions)
        return await preview_turn(turn, team)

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

        Each argument replaces what would be copied: `fork(messages=())` starts afresh. `checkpoint` is never
        copied, since the fork would overwrite what this agent saves.
        """
        options = {option: getattr(self._config, option) for option in Options.__annotations__}
        options.update({"checkpoint": None, **overrides})
        forked = Agent(
            self.name if name is None else name,
            client=self._config.client if client is None else client,
            messages=self.messages if messages is None else messages,
            conversation=conversation,
            **options,
        )
        inherited = self._inherited(forked, copies_history=messages is None)
        forked._config = replace(forked._config, **inherited)
        if messages is None and self._state.keeps_transcript:
            forked._state.set_transcript(self._state.transcript())
        if messages is None:
            forked._state.question = self._state.question
        return forked

    def as_tool(self, description: str, *, name: str | None = None, share_approve: bool = True) -> Tool:
        """Return a tool through which another agent can ask this one, as a helper.

        Each call runs on a fork, so calls run in parallel and leave this history alone. What a call spends
        counts in this agent's usage and in the caller's, and the caller's `on_event` gets its events.
        A helper that pauses is kept in its caller's messages, and goes on where it was. A helper that fails
        tells its caller what it had done and found.

        Args:
            description: Tells the calling model what this agent is good for.
            name: The tool's name. The default is made from the agent's.
            share_approve: False keeps the helper's calls from the caller's `approve`, which otherwise sees
                them at any depth.
        """
        ask = partial(self._help, share_approve=share_approve)
        return Helper(ask, name=name or as_name(self.name), description=description)

    def as_handoff(self, description: str, *, name: str | None = None) -> Tool:
        """Return a tool through which another agent can put this one in charge of its conversation.

        This agent's system messages, tools, model and client then take over the same history, in that turn
        and in later turns. This agent is offered the other handoffs, and a way back.

        Args:
            description: Tells the calling model which requests are for this agent.
            name: The tool's name. The default is made from the agent's.
        """
        return Handoff(self, name=name or as_name(self.name), description=description)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the history and the conversation id to a JSON file, atomically.

        Once an agent has been saved or loaded, it keeps the messages that its memory drops, and saves them.
        """
        write_history(path, self._config.conversation, self._lineage(), self._state.transcript())
        self._state.keeps_transcript = True

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replace the history and the conversation id with those that `save` wrote.

        An agent with a memory goes on from the working history. An agent with no memory gets every message.
        A damaged or newer file raises `AgencyError`, and changes nothing.
        """
        self._state.check_idle(self.name)
        if self._state.keeper is not None:
            raise ValueError(
                "A stored conversation cannot load a file. Load it in a fork, and append its messages."
            )
        conversation, ancestors, transcript = read_history(path)
        if self._config.memory is None:
            transcript = Transcript(transcript.messages, transcript.messages)
        self._state.set_transcript(transcript)
        self._config = replace(self._config, conversation=conversation, branch=new_id(), ancestors=ancestors)

    def _inherited(self, fork: "Agent", *, copies_history: bool) -> dict[str, Any]:
        """Return the fields of a fork's config that say where it comes from."""
        own = vars(self._config)
        if fork.config.conversation == own["conversation"]:
            kept = {name: own[name] for name in ("branch", "ancestors", "_user", "_copied_from")}
            return kept | {"_views": dict(own["_views"])}
        fields: dict[str, Any] = {"_user": own["_user"]}
        if fork.messages:  # Those that were passed may be a part of this history, as in a rewind.
            fields["_copied_from"] = (*own["_copied_from"][:_EARLIEST_SOURCES], own["conversation"])
        if copies_history:
            fields |= {"ancestors": self._lineage(), "_views": dict(own["_views"])}
        return fields

    def _lineage(self) -> Ancestors:
        """Return the ancestors of a fork or a saved copy that is made now: this agent's, and this agent."""
        return (*self._config.ancestors, (self._config.branch, unix_time()))

    def _new_turn(
        self,
        state: AgentState,
        client: Client | None,
        overrides: Mapping[str, Any],
        wanted: Answer | None,
        sample: int | None,
    ) -> tuple[Turn, Team]:
        turn = Turn(_with_options(self._config, overrides, client), state, wanted, sample)
        return turn, Team(turn, self._config.tools, overrides if client is None else [*overrides, "client"])

    async def _help(self, message: str, *, share_approve: bool) -> str:
        """Answer one call of `as_tool`'s tool, on a fork."""
        call = running if isinstance(running := current_scope().caller, RunningCall) else None
        caller = Turn(self._config, self._state) if call is None else call.turn
        options = helper_options(self._config, caller)
        if call is None or call.resumed is None:
            helper = self.fork(**options)
            helper.listen(message)
            transcript = Transcript(helper.messages, helper.messages)
        else:
            helper = self.fork(conversation=call.resumed.conversation, **options)
            transcript = call.resumed.transcript
        # If the helper fails, the caller is told of all its calls, even calls that a memory has dropped.
        helper._state.set_transcript(transcript)  # noqa: SLF001
        helper._state.question = WHOLE_HISTORY  # noqa: SLF001
        turn = Turn(helper.config, helper._state)  # noqa: SLF001
        turn.shared_approvers = caller.approvers() if share_approve else caller.shared_approvers
        respond = partial(take_turn, turn, Team(turn, helper.config.tools, ()))
        try:
            return await run_as_helper(turn, call, respond)
        finally:
            for state in {self._state, caller.state}:
                state.usage += helper.usage


def _with_options(config: Config, options: Mapping[str, Any], client: Client | None = None) -> Config:
    """Return the config with these options and this client. An option that is None gets its default."""
    if not options and client is None:
        return config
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
    config = Config(**values)
    if config.tools:
        check_names(config)
    return config
