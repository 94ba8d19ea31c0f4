"""From Python 3.14, an annotation may name a type that only type checkers import, with no quotes."""

import __future__

import sys
from functools import partial

import pytest

from agency import Agent, Tool
from agency.evals import evaluate
from agency.temporal import durable_tool
from agency.testing import ScriptedClient

from support.helpers import use


def define(source):
    """Return the function `f`. Before Python 3.14, postponed annotations stand in for deferred ones."""
    flags = 0 if sys.version_info >= (3, 14) else __future__.annotations.compiler_flag
    names = {"__name__": __name__}
    exec(compile(source, "<test>", "exec", flags), names)
    return names["f"]


@pytest.mark.parametrize("make", [Tool.from_function, durable_tool])
def test_a_tool_needs_only_the_types_of_the_parameters_that_the_model_fills(make):
    function = define("def f(database: Connection, count: int) -> Rows: ...")
    assert make(partial(function, "db")).schema["properties"] == {"count": {"type": "integer"}}
    with pytest.raises(TypeError, match=r"The type of 'database' .* cannot be found: name 'Connection'"):
        make(function)


async def test_a_tool_runs_without_the_type_of_its_result():
    tool = Tool.from_function(define("def f(count: int) -> Rows: return count * 2"))
    assert (await use(tool, count=2)).text == "4"


async def test_a_score_needs_none_of_its_types():
    seen = []
    score = partial(define("def f(seen, case: Case, value: Answer): seen.append(value); return True"), seen)
    await evaluate(
        Agent("a", client=ScriptedClient("4")), [{"q": "2+2"}], prompt="{{ q }}", scores={"s": score}
    )
    assert seen == ["4"]
