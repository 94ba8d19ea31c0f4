"""Writing a log's turns, totals and calls for a person.

Whatever a user, a tool or a model wrote is indented below a heading, so that it cannot pass for one.
"""

import time
from collections.abc import Iterator, Sequence
from itertools import takewhile

from agency import LoggedTurn, LogTotal, Reply, Usage
from agency._util.text import as_lines, format_table, format_usd, one_line
from agency.cli._log.breaks import Break
from agency.cli._log.prompt import Entry, abbreviated, as_json
from agency.cli._log.steps import Step
from agency.messages import attachment_note

_MODELS_ROLES = ("assistant", "model", "function_call", "reasoning")
_SHORTEST_CACHE_SECONDS = 300


def turns_table(turns: Sequence[LoggedTurn]) -> str:
    rows = [["turn", "started", "agent", "user", "outcome", "calls", "in", "out", "seconds", "cost"]]
    for turn in turns:
        outcome = f"failed: {turn.error.partition(':')[0]}" if turn.outcome == "failed" and turn.error else ""
        names = [turn.id, _when(turn.started), turn.agent, turn.user or "", outcome or turn.outcome]
        counts = [turn.calls, turn.usage.input_tokens, turn.usage.output_tokens]
        seconds = "" if turn.seconds is None else f"{turn.seconds:.2f}"
        rows.append([*names, *map(str, counts), seconds, format_usd(turn.usd)])
    if not any(turn.user for turn in turns):
        return format_table([row[:3] + row[4:] for row in rows], text_columns=4)
    return format_table(rows, text_columns=5)


def totals_table(totals: Sequence[LogTotal]) -> str:
    rows = [["day", "agent", "model", "calls", "failed", "in", "cached", "out", "cost"]]
    rows += [[row.day, row.agent, row.model or "", *_sums([row])] for row in totals]
    return format_table([*rows, ["total", "", "", *_sums(totals)]], text_columns=3)


def _sums(totals: Sequence[LogTotal]) -> list[str]:
    usage = sum((row.usage for row in totals), Usage())
    counts = [sum(row.calls for row in totals), sum(row.failed for row in totals)]
    counts += [usage.input_tokens, usage.cache_read_tokens, usage.output_tokens]
    known = [row.usd for row in totals if row.usd is not None]
    return [*map(str, counts), format_usd(sum(known) if len(known) == len(totals) else None)]


def turn_heading(turn: LoggedTurn) -> str:
    names = {"agent": turn.agent, "conversation": turn.conversation, "user": turn.user}
    lines = [
        f"Turn {turn.id}, {_when(turn.started)}: {turn.outcome}",
        one_line(", ".join(f"{name} {value}" for name, value in names.items() if value)),
        f"{_count(turn.calls, 'call')}, {_figures(turn.usage, turn.seconds, turn.usd)}",
        _block("error", turn.error, "") if turn.error else "",
    ]
    return "\n".join(filter(None, lines))


def step_text(step: Step) -> str:
    call, record = step.call, step.call.record
    who = " ".join(filter(None, [record.agent, "(memory)" if record.purpose == "memory" else ""]))
    where = " at ".join(filter(None, [record.model, call.endpoint]))
    outcome = f"{record.outcome}: {record.error}" if record.error else record.outcome
    figures = _figures(record.usage, record.seconds, record.usd) + " (estimated)" * record.estimated
    if record.waited >= 0.01:
        figures += f", after waiting {record.waited:.2f} s"
    lines = [
        one_line(f"Call {step.number}: {', '.join(filter(None, [who, where, outcome]))}"),
        f"  {figures}",
    ]
    if step.prefix_break is not None:
        lines += _break_lines(step.prefix_break)
    lines += _request_lines(step)
    if call.reply is not None:
        lines += _reply_lines(call.reply)
    if call.partial:
        lines.append(_block("cut reply", call.partial))
    if call.error:
        lines.append(_block("error", call.error))
    return "\n".join(lines)


def _break_lines(broken: Break) -> Iterator[str]:
    yield f"  ! The prefix broke: {one_line(broken.change.what)}."
    yield f"  !   before: {as_json(broken.change.before)}"
    yield f"  !   after:  {as_json(broken.change.after)}"
    if not broken.tokens:
        yield "  ! A prompt cache would have saved nothing more."
        return
    dollars = "" if broken.usd is None else f", which cost about {format_usd(broken.usd)} more"
    yield f"  ! About {broken.tokens} tokens could have come from the prompt cache and did not{dollars}."
    if broken.seconds_before > _SHORTEST_CACHE_SECONDS:
        yield f"  ! After {broken.seconds_before / 60:.0f} minutes, the cache may have expired anyway."


def _request_lines(step: Step) -> Iterator[str]:
    if step.options:
        yield _block("options", ", ".join(f"{name}={as_json(value)}" for name, value in step.options.items()))
    for name, tool in step.tools.items():
        if tool is None:
            yield f"  (the tool {one_line(name)} is no longer offered)"
        else:
            rest = {key: value for key, value in tool.items() if key not in ("name", "description")}
            yield _block(f"tool {name}", f"{tool.get('description') or ''}\n{as_json(rest)}")
    for kind, entries in step.messages:
        if kind == "same":
            yield f"  ({_count(len(entries), 'message')} as in call {step.compared_with})"
        elif kind == "dropped":
            yield f"  (without {_count(len(entries), 'message')} of call {step.compared_with})"
        else:
            if echo := _echo_length(entries, step.earlier_reply):
                yield f"  (the reply to call {step.compared_with})"
            yield from (_block(entry.role, "\n".join(map(as_lines, entry.parts))) for entry in entries[echo:])


def _echo_length(entries: Sequence[Entry], reply: Reply | None) -> int:
    """Return how many of the first entries only send back a reply, which has been shown."""
    if reply is None:
        return 0
    echo = list(takewhile(lambda entry: entry.role in _MODELS_ROLES, entries))
    sent = as_json([entry.parts for entry in echo])
    said = [reply.message.text.strip(), *(call.name for call in reply.message.tool_calls)]
    return len(echo) if any(said) and all(as_json(text)[1:-1] in sent for text in said) else 0


def _reply_lines(reply: Reply) -> Iterator[str]:
    message = reply.message
    if message.reasoning:
        yield _block("reasoning", message.reasoning)
    parts = [message.text, *map(attachment_note, message.attachments)]
    parts += [f"calls {call.name} {call.arguments}" for call in message.tool_calls]
    ending = "" if reply.finish in ("stop", "tool_calls") else f" ({reply.finish})"
    yield _block(f"reply{ending}", "\n".join(filter(None, parts)))


def _block(heading: str, text: str, indent: str = "  ") -> str:
    lines = abbreviated(text).strip("\n").splitlines()
    if len(lines) == 1:
        return f"{indent}{one_line(heading)}: {lines[0]}"
    return "\n".join([f"{indent}{one_line(heading)}:", *(f"{indent}  {line}" for line in lines)])


def _figures(usage: Usage, seconds: float | None, usd: float | None) -> str:
    cached = f" ({usage.cache_read_tokens} cached)" if usage.cache_read_tokens else ""
    figures = [f"{usage.input_tokens} tokens in{cached}", f"{usage.output_tokens} out"]
    figures += [] if seconds is None else [f"{seconds:.2f} s"]
    return ", ".join(figures if usd is None else [*figures, format_usd(usd)])


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _when(started: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(started))
