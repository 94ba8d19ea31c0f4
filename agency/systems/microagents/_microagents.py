"""Delegating by purpose: reuse an agent, or try up to three new ones and keep the first that passes."""

import asyncio
import os
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from agency import Agent, Event, StepLimitError, Tool
from agency._calls.backend import describe as describe_client
from agency._runtime.event_loops import cancel_and_wait
from agency._turn.reporting import combine_handlers
from agency._util.checks import check_count, check_number
from agency._util.text import normalised, shorten
from agency.providers import Local
from agency.systems._forms import ShortText, one_of, output_model, up_to
from agency.systems._room import room_for
from agency.systems._run import GaveUp, Outcome, System
from agency.systems._tool_text import describe
from agency.systems._toolkit import Toolkit
from agency.systems.microagents._action_loop import ActionLoop
from agency.systems.microagents._agent_run import AgentRun
from agency.systems.microagents._code import NotReusable, reusable_code
from agency.systems.microagents._prompts import PROMPTS
from agency.systems.microagents._purposes import Purposes
from agency.systems.microagents._store import PRIME, Microagent, MicroagentStore
from agency.tools.tool import refuse_needing_approval
from agency.vectors import Embedder

_CANDIDATES = 3
_SHORTLIST = 5
_NONE = "none"
_PASS_MARK = 4
_MOST_LINES_REMEMBERED = 200
_LEAST_CHARS_A_CALL = 120


class Microagents(System):
    """A prime agent that answers by delegating to agents that are written for a purpose, judged and kept.

    Later runs on the same object are follow-ups. It has `"gave_up"` if it delegated and no agent passed, or
    if its answer is no result. Besides an agent's events, it reports `delegate`, `reused`, `candidate`,
    `written`, `answer`, `verdict`, `evolved`, `skipped`, `kept`, `code_not_kept`, `cancelled`, `failed`,
    `demoted` and `shortened`.

    Args:
        agent: The agent to fork. The microagents may use its tools, and its `approve` applies.
        path: A SQLite file for the agents.
        embedder: Shortlists the agents for a purpose. The default is `LocalEmbedder()`.
        code_tool: Runs the code that agents write. The default is the agent's isolated `Python` or its
            `Sandbox`, or else a new `Sandbox`.
        fetch: A `Fetch`, to let agents and the default sandbox read the web.
        starters: Whether to add the starter agents. A deleted starter does not come back.
        reuse_score: The least cosine between an agent's purpose and the wanted one, for it to be shortlisted.
        max_depth: The most levels of agents below the prime one.
        max_moves: The most actions of one agent for one request. The last is its answer.
        max_evolutions: How often a candidate may rewrite its prompt.
        context_chars: About how much of a transcript a prompt may quote.
        max_steps: The most actions in one run, of all agents together.
        on_event: A sync or async callable that gets each `Event`.
        prompts: Jinja texts to replace any of `agency.systems.microagents.PROMPTS`.
    """

    def __init__(
        self,
        agent: Agent,
        *,
        path: str | os.PathLike[str] | None = None,
        embedder: Embedder | None = None,
        code_tool: Tool | None = None,
        fetch: Tool | None = None,
        starters: bool = True,
        reuse_score: float = 0.3,
        max_depth: int = 3,
        max_moves: int = 6,
        max_evolutions: int = 2,
        context_chars: int | None = None,
        max_steps: int = 60,
        on_event: Callable[[Event], object] | None = None,
        prompts: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(agent, PROMPTS, max_steps=max_steps, on_event=on_event, prompts=prompts)
        check_number("reuse_score", reuse_score)
        check_count("max_depth", max_depth)
        check_count("max_moves", max_moves, least=2)
        check_count("max_evolutions", max_evolutions, least=0)
        context_chars = room_for(self.agent.config, context_chars)
        self._toolkit = Toolkit(self.agent, code_tool, fetch)
        refuse_needing_approval(self._toolkit.tools.values(), "Microagents")
        if taken := self._toolkit.tools.keys() & {"delegate", "answer"}:
            raise ValueError(f"A microagent has an action named {taken.pop()!r}, so no tool can be.")
        # Racing candidates would each repeat a side effect, or wait in line for a model in this process.
        self._can_race = not (
            any(map(self._toolkit.has_side_effects, self._toolkit.tools.values()))
            or isinstance(describe_client(self.agent.config.client).backend.provider, Local)
        )
        self._starters = starters
        self._reuse_score = reuse_score
        self._max_evolutions = max_evolutions
        self._context_chars = context_chars
        self._store = MicroagentStore(path)
        self._purposes = Purposes(path, embedder)
        self.conversation: deque[str] = deque(maxlen=_MOST_LINES_REMEMBERED)
        self._action_loop = ActionLoop(
            prompt=self.prompts.render,
            delegate=self._delegate,
            toolkit=self._toolkit,
            conversation=self.conversation,
            max_depth=max_depth,
            max_moves=max_moves,
            context_chars=context_chars,
        )
        self._on_event = combine_handlers(self._action_loop.on_event, self._on_event)

    async def run(self, request: str) -> Outcome:
        """Give the prime agent a request."""
        run = self._start(request)
        prime = Microagent(id=PRIME, purpose=PRIME, prompt=self.prompts.render("prime"))
        with self._one_at_a_time():
            if self._starters:
                await self._store.add_starters()
            agent_run, outcome = AgentRun(run, prime, run.goal, self._store), None
            try:
                outcome = await run.outcome(self._run_prime(agent_run))
            finally:
                self._remember(agent_run, outcome)
        return outcome

    async def agents(self) -> Sequence[Microagent]:
        """Return the stored agents, oldest first."""
        if self._starters:
            await self._store.add_starters()
        return await self._store.all()

    async def delete(self, id: str) -> None:
        """Erase an agent, and all that it created. An unknown id is ignored."""
        await self._store.delete(id)

    def _remember(self, prime: AgentRun, outcome: Outcome | None) -> None:
        """Add a run to the conversation. An unfinished run adds its calls, so that no call is repeated."""
        said = [] if outcome is None else [f"You: {outcome.answer}"]
        if prime.calls and (outcome is None or outcome.stop != "done"):
            reports, room = [call.report for call in prime.calls], self._context_chars // 4
            if sum(map(len, reports)) > room:  # Not `keep_relevant`, which may drop a call altogether.
                reports = [shorten(text, max(room // len(reports), _LEAST_CHARS_A_CALL)) for text in reports]
            said.append("\n".join(["That request was not finished. This was done, and stands:", *reports]))
        if said:
            self.conversation += [f"User: {prime.request}", *said]

    async def _run_prime(self, prime: AgentRun) -> str:
        try:
            await self._action_loop.work(prime)
        except StepLimitError:
            await prime.run.conclude(self._action_loop.last_answer(prime))
            raise
        prime.run.answer = prime.answer
        if prime.delegated and not prime.helped:
            raise GaveUp("No agent passed the judge.")
        if prime.shortfall:
            raise GaveUp(f"The answer is not a result, but the model's {prime.shortfall}.")
        return prime.answer

    async def _delegate(self, caller: AgentRun, purpose: str, request: str) -> str:
        if not purpose or normalised(purpose) in (normalised(agent.purpose) for agent in caller.chain):
            return "Error: Name a purpose that differs from your own, and from those of your callers."
        caller.delegated, caller.failed_findings = True, []
        await caller.emit("delegate", f"{purpose}: {request}")
        try:
            if agent := await self._find(caller, purpose, request):
                answer = await self._reuse(caller.child(agent, request, caller.store, asyncio.Lock()))
            else:
                answer = await self._create(caller, purpose, request)
        except GaveUp as failure:
            # The calls with side effects reach the caller through `inherit_calls`.
            findings = list(dict.fromkeys(caller.failed_findings))
            found = await caller.fit("what failed agents found", findings, self._context_chars // 4)
            heading = ["What was tried and found:"] if found else []
            return "\n".join([f"Error: {failure}", *heading, *found])
        caller.helped = True
        if caller.caller is None:
            caller.run.answer = answer
        return f"Result: {answer}"

    async def _find(self, caller: AgentRun, purpose: str, request: str) -> Microagent | None:
        """Return the caller's own child for a purpose, if it has one."""
        children: dict[str, Microagent] = {}
        for child in await caller.children(self._toolkit):
            children.setdefault(normalised(child.purpose), child)
        if not children or normalised(purpose) in children:
            return children.get(normalised(purpose))
        # An embedding cannot tell "CSV to JSON" from "JSON to CSV", so the model has the last word.
        ranked = await self._purposes.nearest(purpose, [child.purpose for child in children.values()])
        shortlist = [name for name, score in ranked[:_SHORTLIST] if score >= self._reuse_score]
        if not shortlist:
            return None
        shown = await caller.run.fit_text("a request", request, self._context_chars // 4, about=purpose)
        prompt = self.prompts.render("choose", purpose=purpose, request=shown, agents=shortlist)
        chosen = await caller.ask("chooser", prompt, output_model(agent=one_of([*shortlist, _NONE])))
        return None if chosen.agent == _NONE else children[normalised(chosen.agent)]

    async def _reuse(self, agent_run: AgentRun) -> str:
        await agent_run.emit("reused", prompt=agent_run.agent.prompt)
        passed = await self._passes(agent_run)
        id, calls = agent_run.agent.id, agent_run.tool_calls
        if await agent_run.store.record(id, agent_run.request, passed=passed, calls=calls):
            await agent_run.emit("demoted", "It keeps failing, so it will not be used again.")
        if not passed:
            raise GaveUp(f"The agent failed. {agent_run.criticism}")
        if agent_run.agent.needs_web or not agent_run.used_web:  # An offline agent's code must work offline.
            await self._keep_code(agent_run, agent_run.store)
        return agent_run.answer

    async def _create(self, caller: AgentRun, purpose: str, request: str) -> str:
        """Try new candidates, side by side if they can be, and keep the first that passes."""
        lock = asyncio.Lock()
        entries: list[AgentRun] = []

        async def try_candidate(number: int) -> AgentRun:
            blank = Microagent(id=os.urandom(4).hex(), purpose=purpose, prompt="")
            entries.append(entry := caller.child(blank, request, MicroagentStore(), lock))
            return await self._run_candidate(caller, entry, number, lock)

        tasks = [asyncio.create_task(try_candidate(n)) for n in range(_CANDIDATES)] if self._can_race else []
        try:
            winner = await _first_to_pass(
                asyncio.as_completed(tasks) if tasks else map(try_candidate, range(_CANDIDATES))
            )
        finally:
            await cancel_and_wait(*tasks)
        descendants = await winner.store.all()
        kept = replace(
            winner.agent,
            parent=caller.agent.id,
            needs_web=winner.used_web or any(agent.needs_web for agent in descendants),
            uses=1,
            tool_calls=winner.tool_calls,
            last_input=request,
        )
        await caller.store.add([kept, *descendants])
        await self._keep_code(winner, caller.store)
        await winner.emit("kept", id=kept.id)
        for entry, task in zip(entries, tasks, strict=False):
            if task.cancelled():
                await entry.emit("cancelled")
        return winner.answer

    async def _keep_code(self, passed: AgentRun, store: MicroagentStore) -> None:
        """Store the code that an answer rests on. If there is none to store, the agent's old code stays."""
        if not passed.proven:
            return
        try:
            description = self._toolkit.code.description
            code = reusable_code(passed.snippets, passed.proven, tool_description=description)
        except NotReusable as reason:
            await passed.emit("code_not_kept", str(reason))
            return
        if code:
            await store.keep_code(passed.agent.id, code)

    async def _run_candidate(
        self, caller: AgentRun, agent_run: AgentRun, number: int, lock: asyncio.Lock
    ) -> AgentRun:
        """Write a candidate, and improve it until it passes. Return the run that passed."""
        if agent_run.run.steps_left <= 0:
            raise StepLimitError("No step is left to try a new candidate with.")
        await agent_run.emit("candidate", f"number {number + 1}")
        about = {"purpose": agent_run.agent.purpose, "request": agent_run.request}
        tools = describe(self._toolkit.tools.values())
        brief = self.prompts.render("create", **about, tools=tools, number=number)
        for evolutions in range(self._max_evolutions + 1):
            if agent_run.run.steps_left <= 0:
                raise StepLimitError("No step is left to try a new prompt with.")
            prompt = await agent_run.run.ask_for_text("writer", brief, owner=agent_run.name, sample=number)
            agent = replace(agent_run.agent, prompt=prompt.strip(), evolutions=evolutions)
            agent_run = caller.child(agent, agent_run.request, agent_run.store, lock)
            await agent_run.emit("evolved" if evolutions else "written", agent.prompt, prompt=agent.prompt)
            if await self._passes(agent_run):
                return agent_run
            brief = self.prompts.render(
                "evolve",
                **about,
                prompt=agent.prompt,
                transcript=await agent_run.fit(
                    "an agent's work", agent_run.transcript, self._context_chars // 2
                ),
                criticism=agent_run.criticism,
            )
        await agent_run.emit("failed", agent_run.criticism)
        raise GaveUp(f"No new agent passed the judge. {agent_run.criticism}")

    async def _passes(self, agent_run: AgentRun) -> bool:
        passed = False
        try:
            passed = await self._run_and_judge(agent_run)
        finally:
            if agent_run.attempt and not passed:  # A winner keeps the lock, since the others are cancelled.
                agent_run.attempt.fail()
            if agent_run.caller and not passed:
                agent_run.caller.failed_findings += agent_run.findings
        return passed

    async def _run_and_judge(self, agent_run: AgentRun) -> bool:
        """Run an agent, and judge what it really did. A judge that gives up is not the agent's failure."""
        try:
            await self._action_loop.work(agent_run)
        except StepLimitError:  # The prime agent's last answer can use the unfinished work.
            if agent_run.caller is not None and agent_run.transcript:
                work = "\n".join(agent_run.transcript)
                agent_run.caller.transcript.append(f"Unfinished work on: {agent_run.request}\n{work}")
            raise
        except GaveUp as error:
            score, agent_run.criticism = 1, str(error)
        else:
            score = await self._judge(agent_run)
        await agent_run.emit("verdict", f"{score}/5. {agent_run.criticism}", score=score)
        return score >= _PASS_MARK

    async def _judge(self, agent_run: AgentRun) -> int:
        """Return the score, and note the criticism and the code that the answer rests on."""
        if agent_run.attempt is not None:
            await agent_run.attempt.acquire()
        count = len(agent_run.snippets)
        prompt = self.prompts.render(
            "judge",
            purpose=agent_run.agent.purpose,
            request=agent_run.request,
            transcript=await agent_run.fit("an agent's work", agent_run.transcript, self._context_chars),
            has_code=count > 0,
        )
        # If the judge names no code, the last snippet counts, unless a failed attempt may have run it.
        default = [] if agent_run.inherited else [count]
        code = {"code": (up_to(count, one_of(range(1, count + 1))), default)} if count else {}
        form = output_model(criticism=ShortText, score=one_of(range(1, 6)), **code)
        verdict = await agent_run.ask("judge", prompt, form)
        agent_run.criticism = verdict.criticism
        agent_run.proven = [number - 1 for number in verdict.code] if count else []
        return int(verdict.score)


async def _first_to_pass(candidates: Iterable[Awaitable[AgentRun]]) -> AgentRun:
    """A step limit does not end the wait, since a candidate that is being judged may still win."""
    failures: list[Exception] = []
    for candidate in candidates:
        try:
            return await candidate
        except (GaveUp, StepLimitError) as failure:
            failures.append(failure)
    raise next((failure for failure in failures if isinstance(failure, StepLimitError)), failures[-1])
