"""Carrying out one task, with its messages stored at each step, so that resuming it repeats no call."""

from collections.abc import Awaitable, Callable, Sequence

from agency import Agent, ContextOverflowError, Message, OutputError, RequestError, StepLimitError
from agency._turn.teams.progress import InnerHistory
from agency._turn.teams.work_done import with_work_done
from agency._turn.transcript import Transcript
from agency.messages import STEERING
from agency.systems.tasks._readings import start_of_task

Save = Callable[[Sequence[Message]], Awaitable[None]]

_CUT = "[The reply was cut here, at the token limit.]"
_NO_RESULT = "This task is not done: its reply was cut off or unusable, twice."
_GO_ON = "An earlier attempt at this task was stopped. Do only what is left."


class NoResult(Exception):
    """A task has had no whole reply. The message tells a model so, and what the task's tools had done."""


async def execute_task(executor: Agent, save: Save, shorter: str) -> tuple[str, Sequence[Message]]:
    """Return a task's result and messages. After a broken reply, ask once more with the prompt `shorter`."""
    try:
        return await _result(executor, save), executor.messages
    except OutputError:
        messages = [*_without_broken_reply(executor), Message("user", shorter, origin=STEERING)]
        executor = executor.fork(messages=messages, conversation=executor.config.conversation)
    try:
        return await _result(executor, save), executor.messages
    except OutputError as error:
        raise NoResult(_with_calls(_NO_RESULT, _without_broken_reply(executor))) from error


async def _result(executor: Agent, save: Save) -> str:
    async def checkpoint(agent: Agent) -> None:
        # A whole answer is stored as the task's result, and a broken reply must not be stored at all.
        if agent.config.tools and agent.unfinished:
            await save(agent.messages)

    try:
        try:
            result = await executor.respond(checkpoint=checkpoint)
        except StepLimitError:  # What the tools have found so far is still worth a result.
            result = await executor.respond(checkpoint=checkpoint, tool_choice="none")
    except (ContextOverflowError, RequestError):  # The server might refuse these messages in every later run.
        await save(_condensed(executor.messages))
        raise
    except BaseException:  # A call may have ended since the last checkpoint.
        await checkpoint(executor)
        raise
    was_cut = executor.last_reply is not None and executor.last_reply.finish == "length"
    return f"{result}\n{_CUT}" if was_cut else result  # Only an agent with `accept_cut` returns a cut reply.


def _without_broken_reply(executor: Agent) -> Sequence[Message]:
    return executor.messages if executor.unfinished else executor.messages[:-1]


def _condensed(messages: Sequence[Message]) -> list[Message]:
    """Return the messages with a summary in place of the task's calls. If nothing was done, return []."""
    start = next((n for n in range(start_of_task(messages), len(messages)) if messages[n].tool_calls), None)
    if start is None:
        return list(messages) if any(m.text.startswith(_GO_ON) for m in messages) else []
    return [*messages[:start], Message("user", _with_calls(_GO_ON, messages), origin=STEERING)]


def _with_calls(text: str, messages: Sequence[Message]) -> str:
    return with_work_done(text, [InnerHistory("", Transcript(messages, messages))])
