"""The messages of the plain agent and of ReAct, which `Conversations` keeps."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from agency import Agent, Attachment, Conversations, Event, Message, Paused, ToolCall
from agency._conversations.holder import Holder
from agency._turn.state import INTERRUPTED
from agency._turn.teams.progress import is_broken, unanswered, with_agent_data
from agency.cli._systems import make_react
from agency.cli._web.conversation import Conversation
from agency.config import Decision
from agency.systems import Outcome
from agency.tools.tool import error_result


class TurnView(Protocol):
    """What the plain agent's turn needs of the run that shows it."""

    def set_holder(self, holder: Holder | None) -> None:
        """Take the open conversation when its agent can be steered, and None when the turn has ended."""

    async def decisions(self, awaiting: Sequence[ToolCall]) -> dict[str, Decision]:
        """Show the calls, and wait until at least one of them has a decision."""

    async def show_decisions(self, agent: Agent) -> None:
        """Mark the decided calls in the chat. The turn calls this after each save, before a tool starts."""


class Histories:
    def __init__(self, path: Path) -> None:
        self.conversations = Conversations(path)
        self._hold = self.conversations._hold  # noqa: SLF001

    async def end_leases(self) -> None:
        """Call this once the folder is locked. Any lease is then that of a server which was killed."""
        await self.conversations._end_all_leases()  # noqa: SLF001

    async def add(self, agent: Agent, conversation: Conversation, key: str, message: Message) -> None:
        """Store a message of the user's, unless one with this key is stored."""
        async with self._hold(agent, conversation.id, "") as holder:
            if await holder.position_of(key) is None:
                if unfinished := conversation.unfinished_reply():  # The message may refer to that reply.
                    holder.add_unfinished_reply(*unfinished)
                await holder.add_question(with_agent_data(message, id=key))

    async def take_turn(self, agent: Agent, id: str, view: TurnView) -> str:
        """Go on with the plain agent's turn from wherever it stands, and return its answer."""
        async with self._hold(agent, id, "") as holder:
            agent = holder.agent
            if agent.messages and not (agent.unfinished or is_broken(agent.messages[-1])):
                return agent.messages[-1].text  # The server was killed before it had shown this answer.
            view.set_holder(holder)
            try:
                return await _respond(holder, view)
            finally:
                view.set_holder(None)

    async def run_react(self, agent: Agent, id: str, question: str) -> Outcome:
        """ReAct takes its turns on a fork of its own, so each of its messages is copied as it comes."""
        async with self._hold(agent.fork(on_event=None), id, "") as holder:
            stored = holder.agent

            async def copy(event: Event) -> None:
                if event.kind == "message" and event.parent is None:
                    stored.append(Message.from_dict(event.data))
                    await holder.save()

            stored.append(*results_of_interrupted(stored.messages))
            react = make_react(agent, on_event=copy)
            react.agent = react.agent.fork(conversation=id)  # A log deletes the run's calls by this id.
            [rules] = react.history
            react.history = [rules, *stored.messages]
            try:
                return await react.run(question)
            finally:
                _keep(holder, [message for message in react.history if message.origin != rules.origin])

    async def images(self, id: str, key: str) -> list[Attachment]:
        """Return the images of the message that has this key."""
        message = await self.conversations._message(id, "", key)  # noqa: SLF001
        return [] if message is None else images_of(message)


def images_of(message: Message) -> list[Attachment]:
    return [file for file in message.attachments if file.media_type.startswith("image/")]


def results_of_interrupted(messages: Sequence[Message]) -> list[Message]:
    """Return a result for each open call, in a history that does not say which calls had started."""
    return [error_result(call, INTERRUPTED) for call in unanswered(messages)]


async def _respond(holder: Holder, view: TurnView) -> str:
    decisions: dict[str, Decision] = {}
    while True:
        try:
            return await holder.agent.respond(decisions=decisions, checkpoint=view.show_decisions)
        except Paused:
            if not holder.agent.awaiting:
                raise
        await holder.save()
        decisions = await view.decisions(holder.agent.awaiting)


def _keep(holder: Holder, history: list[Message]) -> None:
    """Store the history that ReAct ended with, which a memory or a refusal may have changed."""
    stored = holder.agent
    if not history:
        return
    stored.append(*results_of_interrupted(stored.messages))
    if history[-1].role == "assistant" and stored.messages[-1].role != "assistant":
        stored.append(history[-1])  # ReAct reports no event for the answer that it gives at its step limit.
    holder.set_working_history(history)
