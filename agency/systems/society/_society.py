"""A person's loop: plan, have what may have effects approved, act, check the results, reply."""

import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agency import AgencyError, Agent, Event, StepLimitError, Tool
from agency._storage.database import file_or_none
from agency._util.checks import check_count
from agency._util.text import as_lines
from agency.systems._arguments import arguments_for
from agency.systems._forms import ShortText, one_of, output_model, up_to
from agency.systems._room import room_for
from agency.systems._run import GaveUp, Outcome, System
from agency.systems._tool_text import needs_fields, unfenced
from agency.systems._toolkit import Toolkit
from agency.systems.society._actions import MOST_CALLS, Actions, Setback
from agency.systems.society._filtered import is_filtered, redactions_to_try
from agency.systems.society._people import Job, Member, Person
from agency.systems.society._prompts import PROMPTS
from agency.systems.society._store import SocietyStore
from agency.tools.tool import refuse_needing_approval

logger = logging.getLogger(__name__)

_LONGEST_PLAN = 5

_Verdict = output_model(opinion=ShortText, approved=bool)


class Society(System):
    """A leader who answers the user, and may invite people, talk to them, and build and use tools.

    Later runs on the same object go on with the same people and their memories. Besides an agent's events,
    it reports `heard`, `plan`, `opinion`, `setback`, `joined`, `built`, `skipped`, `shortened` and `answer`.

    Args:
        agent: The agent to fork. The leader has its name and its tools, and its `approve` applies.
        path: A SQLite file that keeps the people, their memories and the tools that they built.
        code_tool: Runs the code that people write. The default is the agent's isolated `Python` or its
            `Sandbox`, or else a new `Sandbox`.
        fetch: A `Fetch`, to let people and the default sandbox read the web.
        max_people: The most people, the leader included.
        max_depth: The most people who may be waiting, one on another, for an answer.
        max_plans: The most plans for one message, before a person gives up.
        context_chars: How much of a person's past a prompt may quote. The default suits the model's context.
        max_steps: The most plans and actions in one run, of all people together. Each tool call is an action.
        on_event: A sync or async callable that gets each `Event`.
        prompts: Jinja texts to replace any of `agency.systems.society.PROMPTS`.
    """

    def __init__(
        self,
        agent: Agent,
        *,
        path: str | os.PathLike[str] | None = None,
        code_tool: Tool | None = None,
        fetch: Tool | None = None,
        max_people: int = 8,
        max_depth: int = 3,
        max_plans: int = 4,
        context_chars: int | None = None,
        max_steps: int = 40,
        on_event: Callable[[Event], object] | None = None,
        prompts: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(agent, PROMPTS, max_steps=max_steps, on_event=on_event, prompts=prompts)
        check_count("max_people", max_people)
        check_count("max_depth", max_depth)
        check_count("max_plans", max_plans)
        context_chars = room_for(self.agent.config, context_chars)
        toolkit = Toolkit(self.agent, code_tool, fetch)
        refuse_needing_approval(toolkit.tools.values(), "Society")
        self._leader = Member(
            name=self.agent.name, persona=self.prompts.render("leader"), tools={**toolkit.tools}
        )
        file = file_or_none(path)
        store = None if file is None else SocietyStore(file, self._leader)
        self._actions = Actions(self._leader, toolkit.code, store, max_people=max_people, max_depth=max_depth)
        self._max_plans = max_plans
        self._context_chars = context_chars

    @property
    def people(self) -> Sequence[Person]:
        """The leader, then the others in the order in which they joined."""
        return tuple(member.as_person() for member in self._actions.people)

    async def run(self, message: str) -> Outcome:
        """Give the leader a message, and wait for the answer."""
        run = self._start(message)
        with self._one_at_a_time():
            return await run.outcome(self._lead(Job(run, self._leader, run.goal)))

    async def _lead(self, job: Job) -> str:
        try:
            return await self._answer(job)
        except (StepLimitError, GaveUp) as error:
            job.run.answer = await job.report(self._context_chars)
            job.finished += [("unfinished", report) for report in job.unfinished]  # For the last reply.
            # With nothing done, somebody who gives up has nothing to report.
            if job.finished or isinstance(error, StepLimitError):
                await job.run.conclude(self._ask(job, "writer", "last"))
                await self._actions.remember(job, [f"You stopped, and replied: {job.run.answer}"])
            raise

    async def _answer(self, job: Job) -> str:
        await job.emit("heard", job.message, persona=job.person.persona)
        said, remembered = [], len(job.finished)
        try:
            await self._work(job)
            answer: str = await self._ask(job, "writer", "reply")
            said.append(f"You replied: {answer}")
        finally:  # What was done stays done, however the work ends.
            reports = [report for _, report in job.finished[remembered:]] + job.unfinished
            # A message that came to nothing is forgotten: words that a filter stops would fail later runs.
            if reports or said:
                await self._actions.remember(job, [f"{job.sender} said: {job.message}", *reports, *said])
        await job.emit("answer", answer)
        return answer

    async def _work(self, job: Job) -> None:
        """Make plans until one is carried out to its end, and its results answer the message."""
        for _ in range(self._max_plans):
            earlier = {key for key, _ in job.finished}
            try:
                for step in await self._plan(job):
                    await self._run_step(job, step.action, step.goal, earlier)
                await self._check_results(job)
                return
            except (Setback, GaveUp) as setback:
                job.setbacks.append(str(setback))
                await job.emit("setback", str(setback))
        raise GaveUp(f"{job.person.name} gave up after {self._max_plans} plans. {job.setbacks[-1]}")

    async def _plan(self, job: Job) -> list[Any]:
        if not (actions := self._actions.possible(job)):
            return []
        job.run.step()
        plan = output_model(steps=up_to(_LONGEST_PLAN, output_model(goal=ShortText, action=one_of(actions))))
        steps = (await self._ask(job, "planner", "plan", plan, actions=actions, most=_LONGEST_PLAN)).steps
        lines = [f"{step.action}: {step.goal}" for step in steps] + [f"reply to {job.sender}"]
        text = "\n".join(f"{number}. {line}" for number, line in enumerate(lines, 1))
        await job.emit("plan", text)
        if any(step.action in ("build", "use") for step in steps):
            verdict = await self._judge(job, "optimizer", "optimize", plan=text)
            if not verdict.approved:
                raise Setback(f"This plan was sent back:\n{text}\nThe opinion: {verdict.opinion}")
        return list(steps)

    async def _check_results(self, job: Job) -> None:
        if job.finished and not (verdict := await self._judge(job, "checker", "check")).approved:
            job.fell_short = True
            raise Setback(f"The results do not answer the message yet: {verdict.opinion}")

    async def _run_step(self, job: Job, action: str, goal: str, earlier: set[str]) -> None:
        """Fill in one step, have it reviewed if it may have effects, and run its parts until one fails."""
        job.run.step()
        job.goal = goal
        parts = await self._fill_in(job, action, goal)
        keys = [self._actions.key(job, action, fields) for fields in parts]
        has_acted = False
        for number, (key, fields) in enumerate(zip(keys, parts, strict=True)):
            if number > 0:
                job.run.step()
            if key not in earlier:
                # New calls in a row share one review. It leaves out repeats, since they may be skipped.
                if number == 0 or keys[number - 1] in earlier:
                    end = next((n for n in range(number, len(keys)) if keys[n] in earlier), len(keys))
                    await self._require_approval(job, action, goal, parts[number:end])
            elif not await self._may_repeat(job, action, goal, fields, earlier):
                nudge = self.prompts.render("repeat")
                job.setbacks.append(f"You tried to repeat {action} {_details([fields])}. {nudge}")
                await job.emit("skipped", f"It was done under an earlier plan: {action}\n{as_lines(fields)}")
                continue
            try:
                job.finished.append((key, await self._act(job, action, fields, in_same_reply=has_acted)))
                has_acted = True
            except Setback as setback:
                rest = "\nThe step's later calls did not run." if parts[number + 1 :] else ""
                raise Setback(f"{setback}{rest}") from None

    async def _fill_in(self, job: Job, action: str, goal: str) -> list[dict[str, Any]]:
        """Return the fields of each part of a step. Only `use` has several parts, which are its calls."""
        form = self._actions.form(job, action)
        answer = await self._ask(job, "executor", "execute", form, action=action, goal=goal, most=MOST_CALLS)
        fields = answer.model_dump()
        parts = [fields, *fields.pop("more_calls", [])]
        if len(parts) > MOST_CALLS:
            raise Setback(f"A step may make up to {MOST_CALLS} calls, so none of the {len(parts)} ran.")
        if action == "use":  # Before the review, which must see what would run.
            for call in parts:
                call["input"] = await self._tool_input(job, goal, call["tool"], call["input"])
        return parts

    async def _require_approval(self, job: Job, action: str, goal: str, parts: list[dict[str, Any]]) -> None:
        if any(self._actions.has_effects(job, action, fields) for fields in parts):
            verdict = await self._review(job, "review", action, goal, parts)
            if not verdict.approved:
                refused = "\n".join(map(as_lines, parts))
                raise Setback(f"The reviewer refused to {action}: {verdict.opinion}\n{refused}")

    async def _may_repeat(
        self, job: Job, action: str, goal: str, fields: dict[str, Any], earlier: set[str]
    ) -> bool:
        """An action may run again if later work may have changed what it gives, as a fix does for a test."""
        since = job.done_since(self._actions.key(job, action, fields))
        if action == "use" and not self._actions.has_effects(job, action, fields):
            return bool(since or job.unfinished)  # A call that failed may have changed a file too.
        if not (since if job.fell_short else since - earlier):
            return False
        # Even a message is reviewed here: a friend who gets it again may repeat all that they did.
        return bool((await self._review(job, "rerun", action, goal, [fields])).approved)

    async def _act(self, job: Job, action: str, fields: dict[str, Any], *, in_same_reply: bool) -> str:
        if action == "invite":
            return await self._actions.invite(job, **fields)
        if action == "talk":
            return await self._talk(job, **fields)
        if action == "build":
            return await self._actions.build(job, **fields)
        return await self._actions.use(job, **fields, in_same_reply=in_same_reply)

    async def _tool_input(self, job: Job, goal: str, name: str, given: str) -> str:
        tool = job.person.tools[name]
        if not needs_fields(tool, unfenced(given)):
            return given
        results = (await job.situation(self._context_chars, job.person.redactions))["finished"]
        task = f"{job.message}\n{goal}"
        return await arguments_for(
            job.run, tool, unfenced(given), task=task, results=results, owner=job.person.name
        )

    async def _talk(self, job: Job, to: str, message: str) -> str:
        friend = job.free_friends[to]
        finished = job.abandoned.setdefault(friend, [])  # Actions to skip if the friend is asked again.
        waiting = (*job.waiting, job.person)
        theirs = Job(job.run, friend, message, waiting, finished, abandoned=job.abandoned)
        try:
            answer = await self._answer(theirs)
        except BaseException as error:
            job.was_filtered = theirs.was_filtered
            if report := await theirs.report():
                ending = "ran out of steps" if isinstance(error, StepLimitError) else "gave no answer"
                job.unfinished.append(f"You told {to}: {message}\n{to} {ending}. {report}")
            if isinstance(error, GaveUp):
                report = await theirs.report(self._context_chars // 8)
                raise Setback(f"{error}\n{report}".rstrip()) from error
            raise
        del job.abandoned[friend]
        return f"You told {to}: {message}\n{to} answered: {answer}"

    async def _review(
        self, job: Job, prompt: str, action: str, goal: str, parts: list[dict[str, Any]]
    ) -> Any:
        return await self._judge(job, "reviewer", prompt, action=action, goal=goal, details=_details(parts))

    async def _judge(self, job: Job, role: str, prompt: str, **data: Any) -> Any:
        verdict = await self._ask(job, role, prompt, _Verdict, **data)
        text = f"The {role} {'approves' if verdict.approved else 'objects'}: {verdict.opinion}"
        await job.emit("opinion", text, role=role, approved=verdict.approved)
        return verdict

    async def _ask(self, job: Job, role: str, prompt: str, output: object = None, **data: Any) -> Any:
        """Put a prompt to a role. If a filter stops it, ask again with less of the person's memory."""
        person = job.person
        for redactions in redactions_to_try(list(person.memory), person.redactions):
            text = self.prompts.render(prompt, **await job.situation(self._context_chars, redactions), **data)
            try:
                if output is None:
                    answer = await job.run.ask_for_text(role, text, owner=person.name)
                else:
                    answer = await job.run.ask(role, text, output, owner=person.name)
                break
            except (AgencyError, GaveUp) as error:
                if not is_filtered(error):
                    raise
                job.was_filtered, refusal = True, error
        else:
            raise refusal
        job.was_filtered = False
        if redactions is not person.redactions:
            person.redactions.update(redactions)
            loss = (
                f"A filter refused a prompt, so the model is no longer sent some of {person.name}'s memories."
            )
            logger.warning(loss)
            await job.emit("left_out", loss)
        return answer


def _details(parts: list[dict[str, Any]]) -> str:
    return "\n".join(json.dumps(fields, ensure_ascii=False) for fields in parts)
