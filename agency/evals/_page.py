"""A report as one HTML page, which has no script and makes no request. All that it quotes is text."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from itertools import takewhile
from typing import Any

import jinja2

from agency import Message
from agency._util.text import as_lines, format_usd, one_line, printable
from agency.evals._chart import cost_axis
from agency.evals._records import Trial
from agency.evals._text import MARGIN, choice, cost_note, failures, score_text, unscored_reasons
from agency.messages import attachment_note

_DIFFER = "Cases on which the agents differ"
_UNSCORED = "Cases that lack a score"
_SHORT = "Cases that were not passed"
_PASSED = "Cases that were passed"


def render(report: Any, baseline: Any = None) -> str:
    trials: dict[str, list[Trial]] = {case.id: [] for case in report.cases}
    for trial in report.trials:
        trials[trial.case].append(trial)
    groups: dict[str, list[Any]] = {_DIFFER: [], _UNSCORED: [], _SHORT: [], _PASSED: []}
    by_case = {score: {a: report.by_case(a, score) for a in report.agents} for score in report.scores}
    for case in report.cases:
        means = {
            score: {a: round(values[case.id], 12) for a, values in by_agent.items() if case.id in values}
            for score, by_agent in by_case.items()
        }
        groups[_group(trials[case.id], means)].append((case, trials[case.id], means))

    estimates = {
        score: {a: report.score(a, score, partial=True) for a in report.agents if by_case[score][a]}
        for score in report.scores
    }
    has_choice = report.complete and len(report.agents) > 1
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "lines": as_lines,
        "one_line": one_line,
        "transcript": _transcript,
        "usd": _dollars,
    }
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    page = template.render(
        report=report,
        unscored=unscored_reasons(report),
        failed={name: failures(report, name) for name in report.agents},
        comparisons=report.comparisons(),
        against_baseline=[] if baseline is None else report.comparisons(baseline),
        choices=[choice(report, score, MARGIN) for score in report.scores if has_choice],
        estimates=estimates,
        score_text=score_text,
        cost_note=cost_note,
        copies=sum(case.copies - 1 for case in report.cases),
        axes={score: cost_axis(report, list(scored)) for score, scored in estimates.items() if scored},
        systems={name: _system_messages(report.trials, name) for name in report.agents},
        groups=groups,
    )
    return printable(page)


def _group(trials: Sequence[Trial], means: Mapping[str, Mapping[str, float]]) -> str:
    distinct = [set(by_agent.values()) for by_agent in means.values()]
    if any(len(values) > 1 for values in distinct):
        return _DIFFER
    if any(trial.unscored is not None for trial in trials):
        return _UNSCORED
    return _PASSED if all(values == {1} for values in distinct) else _SHORT


def _system_messages(trials: Sequence[Trial], agent: str) -> tuple[Message, ...]:
    """Return what an agent's histories start with. The page shows that once, and not for each case."""
    history = next((trial.messages for trial in trials if trial.agent == agent and trial.messages), ())
    return tuple(takewhile(lambda message: message.role == "system", history))


def _transcript(messages: Sequence[Message], shown: Sequence[Message] = ()) -> str:
    """Write messages for a person, without a start that is `shown` already. Only a role begins a line."""
    lines = []
    for message in messages[len(shown) :] if messages[: len(shown)] == shown else messages:
        about = filter(None, [message.origin, message.tool_call_id, "failed" * message.is_error])
        parts = [
            message.reasoning and f"[thinking] {message.reasoning}",
            message.text,
            *map(attachment_note, message.attachments),
            *(f"[call {call.id}] {call.name}({call.arguments})" for call in message.tool_calls),
            *(f"[source] {as_lines(source.to_dict())}" for source in message.citations),
        ]
        text = ", ".join([message.role, *about]) + ": " + "\n".join(filter(None, parts))
        lines.append(text.replace("\n", "\n    "))
    return "\n".join(lines)


def _dollars(usd: float | None) -> str:
    return "$0" if usd == 0 else format_usd(usd)
