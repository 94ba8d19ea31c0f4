"""Learning few-shot examples for each node from the runs that go well."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from numbers import Real
from statistics import fmean

from agency import Agent, BudgetError, OutputError, Usage
from agency._runtime.event_loops import call_and_await
from agency._util.checks import check_count, check_number
from agency.systems._forms import ShortText, one_of, output_model
from agency.systems._room import keep_relevant
from agency.systems._run import SystemClient
from agency.systems.programs._examples import Optimization, Step
from agency.systems.programs.interpreter import Interpreter, ProgramOutcome

Metric = Callable[[str, ProgramOutcome], float | Awaitable[float]]

_Verdict = output_model(criticism=ShortText, score=one_of(range(11)))


async def optimize(
    interpreter: Interpreter,
    objectives: Sequence[str],
    *,
    held_out: Sequence[str],
    metric: Metric | None = None,
    threshold: float = 0.7,
    max_examples: int = 4,
    teacher: Agent | None = None,
) -> Optimization:
    """Run each objective, keep the steps of the good runs as examples, and measure what they change.

    It makes one run for each objective and two for each held-out objective. In each run, the workspace and
    the memory are throwaway copies, and the model plays the user. Your own tools really run, so if the
    interpreter has such tools, its questions go to its `ask_user` instead.

    Args:
        interpreter: What to optimise.
        objectives: The objectives to learn from.
        held_out: Other objectives, which are scored with and without the examples.
        metric: A sync or async callable from an objective and its outcome to a score from 0 to 1. Without
            one, a model judges. A run that does not end `"done"` scores 0.
        threshold: The least score of a run whose steps are kept.
        max_examples: The most examples for one node.
        teacher: A stronger agent, to make the runs that are learned from and to judge.
    """
    for name, texts in (("objectives", objectives), ("held_out", held_out)):
        if isinstance(texts, str) or not texts:
            raise ValueError(f"{name} must be a list of at least one objective.")
    if shared := set(objectives) & set(held_out):
        raise ValueError(f"A held-out objective cannot also be learned from: {min(shared)!r}.")
    check_number("threshold", threshold)
    check_count("max_examples", max_examples)
    student = interpreter.agent
    trials = _Trials(interpreter, metric, judge=teacher or student)

    steps: list[Step] = []
    for objective in objectives:
        outcome, score = await trials.run(objective, teacher or student, None)
        if score >= threshold:
            steps += [
                Step(**event.data, score=score) for event in outcome.events if event.kind == "inference"
            ]
    best = tuple(sorted(dict.fromkeys(steps), key=lambda step: -step.score))
    learned = Optimization(before=0, after=0, steps=best, max_examples=max_examples, usage=Usage())

    before = fmean([(await trials.run(objective, student, None))[1] for objective in held_out])
    after = before
    if best:
        after = fmean([(await trials.run(objective, student, learned))[1] for objective in held_out])
    return replace(learned, before=before, after=after, usage=trials.usage)


class _Trials:
    def __init__(self, interpreter: Interpreter, metric: Metric | None, judge: Agent) -> None:
        self.usage = Usage()
        self._interpreter = interpreter
        self._metric = metric
        self._judge = judge

    async def run(
        self, objective: str, agent: Agent, learned: Optimization | None
    ) -> tuple[ProgramOutcome, float]:
        """Make one run that leaves nothing behind, and score it."""
        trial = await self._interpreter.temporary_copy(agent=agent, optimization=learned)
        outcome = await trial.run(objective)
        self.usage += outcome.usage
        if outcome.stop == "budget":
            raise BudgetError(outcome.events[-1].text)
        if outcome.stop == "needs_user":
            raise ValueError(
                f"{outcome.events[-1].text}\nYour tools really run in a trial, so the model does not play "
                "the user. Give the Interpreter an ask_user."
            )
        return outcome, await self._score(objective, outcome) if outcome.stop == "done" else 0.0

    async def _score(self, objective: str, outcome: ProgramOutcome) -> float:
        if self._metric is not None:
            score = await call_and_await(self._metric, objective, outcome)
            if not isinstance(score, Real) or not 0 <= float(score) <= 1:
                raise ValueError(f"A metric must return a number from 0 to 1, not {score!r}.")
            return float(score)
        about = f"{objective} {outcome.answer}"
        trace = "".join(keep_relevant([outcome.trace], self._interpreter.context_chars, about))
        client = SystemClient(self._judge.config.client)
        judge = self._judge.fork(
            client=client, messages=(), tools=None, tool_choice=None, stream=None, on_event=None
        )
        judge.listen(
            self._interpreter.prompts.render("judge", objective=objective, trace=trace, answer=outcome.answer)
        )
        try:
            return float((await judge.respond(output=_Verdict)).score / 10)
        except OutputError:  # What cannot be judged is not learned from.
            return 0.0
        finally:
            self.usage += judge.usage
