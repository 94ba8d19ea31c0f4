"""The benchmark says why a contender's agents failed."""

import json
import runpy

import pytest

from support.helpers import ROOT


@pytest.fixture
def why_agents_failed(monkeypatch):
    """Return a function that runs an agent for each ending, and returns the lines of the report."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    worker, report = (runpy.run_path(str(ROOT / "benchmarks" / name)) for name in ("worker.py", "report.py"))

    async def run(*endings):
        left = list(endings)

        async def turn(history, text, stream):
            ending = left.pop(0)
            if isinstance(ending, Exception):
                raise ending
            return worker["ANSWERS"][False] if ending == "right" else ending, history

        result = json.loads(json.dumps(await worker["fleet"]((list, turn), len(endings), turns=1)))
        return report["why_agents_failed"]({"peer": [result, result]}).splitlines()

    return run


async def test_errors_and_wrong_answers_are_counted_by_cause_over_all_rounds(why_agents_failed):
    error = ConnectionError("No |\nanswer.")
    error.__cause__ = TimeoutError()
    error.__cause__.__context__ = OSError()
    lines = await why_agents_failed("right", error, None, error, KeyError())
    assert lines[2:] == [
        "| peer | 4 | `ConnectionError: No   answer. (from TimeoutError, OSError)` |",
        "| peer | 2 | `A wrong answer: None` |",
        "| peer | 2 | `KeyError` |",
    ]


async def test_long_and_rare_causes_are_cut_short(why_agents_failed):
    lines = await why_agents_failed(*(ValueError(str(number) * 500) for number in range(5)))
    assert lines[2] == f"| peer | 2 | `ValueError: {'0' * 80}` |"
    assert lines[5:] == ["| peer | 4 | Other causes |"]


async def test_a_run_with_no_failure_says_so(why_agents_failed):
    assert await why_agents_failed("right", "right") == ["No agent failed."]
