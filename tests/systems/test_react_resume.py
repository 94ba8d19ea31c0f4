import pytest

from agency import Agent, Paused, RequestError, Usage
from agency.systems import ReAct
from agency.testing import ScriptedClient

from support.helpers import said

REFUND = "Action: refund\nAction Input: {'order': 7, 'notify': True}"


def paused_twice(*replies, **options):
    done, answers = [], [Paused, Paused]

    def refund(order: int, notify: bool = False):
        done.append((order, notify))

    def approve(_call):
        if answers:
            raise answers.pop()
        return True

    script = ScriptedClient(*(said(text, usage=Usage(10, 5)) for text in replies))
    return ReAct(Agent("r", client=script, approve=approve), [refund], **options), done


@pytest.mark.parametrize(("max_steps", "stop", "steps"), [(5, "done", 2), (1, "step_limit", 2)])
async def test_a_paused_run_goes_on_within_its_steps_and_its_outcome_covers_all_of_it(max_steps, stop, steps):
    react, done = paused_twice(REFUND, "Final Answer: Refunded.", max_steps=max_steps)
    with pytest.raises(Paused):
        await react.run("Refund order 7.")
    with pytest.raises(Paused):
        await react.resume()
    outcome = await react.resume()
    assert (outcome.stop, outcome.usage, done) == (stop, Usage(10 * steps, 5 * steps), [(7, True)])
    assert "Refund order 7." in outcome.events[0].text
    with pytest.raises(RequestError, match="no paused run"):
        await react.resume()


async def test_a_new_question_declines_the_waiting_call():
    react, done = paused_twice(REFUND, "Final Answer: Fine.")
    with pytest.raises(Paused):
        await react.run("Refund order 7.")
    assert ((await react.run("Never mind.")).answer, done) == ("Fine.", [])
    with pytest.raises(RequestError, match="no paused run"):
        await react.resume()
