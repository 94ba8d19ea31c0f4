"""Working out the next request without sending it."""

from collections import Counter
from collections.abc import Sequence

from agency._metering.backend import describe
from agency._turn.loop import apply_memory, build_request, output_of
from agency._turn.tool_calls import unanswered
from agency._turn.turn import AgentState, Turn
from agency.client import Delta
from agency.config import Config
from agency.messages import Message
from agency.record import Preview
from agency.tokens import estimate_input

PLACEHOLDER_RESULT = "(This call has not run yet. Its result will go here.)"


async def preview_turn(
    config: Config, history: Sequence[Message], output: object, sample: int | None
) -> Preview:
    wanted = output_of(output)
    results = [Message("tool", PLACEHOLDER_RESULT, tool_call_id=call.id) for call in unanswered(history)]
    turn = Turn(config, AgentState([*history, *results]))  # A state of its own, so the agent's is untouched.
    messages = await apply_memory(turn)
    request = build_request(turn, messages, sample, None if turn.sink() is None else _discard)
    if wanted is not None:
        request = wanted.first_request(request)
    preview = getattr(describe(config.client).provider, "preview", None)
    url, body = (None, None) if preview is None else preview(request)
    tokens = await estimate_input(request)
    return Preview(request=request, url=url, body=body, tokens=tokens, dropped=_dropped(history, messages))


async def _discard(delta: Delta) -> None:
    """A sink that makes the request a streamed one."""


def _dropped(history: Sequence[Message], kept: Sequence[Message]) -> tuple[Message, ...]:
    """Of equal messages, the newest are taken to be those that were kept."""
    remaining = Counter(kept)
    dropped = []
    for message in reversed(history):
        remaining[message] -= 1
        if remaining[message] < 0:
            dropped.append(message)
    return tuple(reversed(dropped))
