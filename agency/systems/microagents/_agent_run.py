"""One agent's work on one request."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from agency.systems._run import Run
from agency.systems._toolkit import Toolkit
from agency.systems.microagents._race import Attempt, Call
from agency.systems.microagents._store import Microagent, MicroagentStore


@dataclass
class AgentRun:
    """An agent at work.

    Attributes:
        store: Holds the agents that this agent has created. A candidate has its own store, in memory, so
            that its agents are kept only if the candidate wins.
        caller: The run that delegated to this agent. It is None for the prime agent.
        attempt: The work that the judge will score. It is None for the prime agent, which is not judged.
        calls: Every call with side effects in the whole run. All of the run's agents share the list.
        inherited: The calls of failed attempts that this agent has been shown.
        withheld: The keys of the inherited calls that this agent chose again, and was shown the result of.
        transcript: Each action with its result, and at last the answer.
        snippets: The Python in the transcript that ran without an error, in order.
        proven: The indexes of the snippets that the judge says the answer rests on.
        findings: The actions that are not among `calls`, with their results.
        failed_findings: The `findings` of the attempts that failed at this agent's latest delegation.
        delegated: Whether this agent has handed work to another agent.
        helped: Whether an agent that got such work has passed the judge.
        was_sent_back: Whether the prime agent has been made to delegate in place of an answer.
        shortfall: What the prime agent's answer is instead of a result, such as "plan".
    """

    run: Run
    agent: Microagent
    request: str
    store: MicroagentStore
    caller: "AgentRun | None" = None
    attempt: Attempt | None = None
    calls: list[Call] = field(default_factory=list)
    inherited: list[Call] = field(default_factory=list)
    withheld: set[str] = field(default_factory=set)
    transcript: list[str] = field(default_factory=list)
    snippets: list[str] = field(default_factory=list)
    proven: list[int] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    failed_findings: list[str] = field(default_factory=list)
    tool_calls: int = 0
    used_web: bool = False
    delegated: bool = False
    helped: bool = False
    was_sent_back: bool = False
    shortfall: str | None = None
    answer: str = ""
    criticism: str = ""

    @property
    def name(self) -> str:
        return self.run.name if self.caller is None else f"{self.agent.purpose} [{self.agent.id}]"

    @property
    def chain(self) -> list[Microagent]:
        """The agents at work, from the one that the prime agent called to this one."""
        return [] if self.caller is None else [*self.caller.chain, self.agent]

    @property
    def attempts(self) -> list[Attempt]:
        """This agent's attempt and its callers' attempts, the innermost first."""
        own = [] if self.attempt is None else [self.attempt]
        return own if self.caller is None else own + self.caller.attempts

    def child(
        self, agent: Microagent, request: str, store: MicroagentStore, lock: asyncio.Lock
    ) -> "AgentRun":
        return AgentRun(self.run, agent, request, store, self, Attempt(lock), self.calls)

    def note(self, entry: str, code: str = "") -> None:
        """Add to the transcript. Code that worked gets a number, by which the judge can name it."""
        if code:
            self.snippets.append(code)
            entry = f"(Code {len(self.snippets)}) {entry}"
        self.transcript.append(entry)

    def inherit_calls(self) -> None:
        """Add the calls of failed attempts to the transcript."""
        for call in self.calls:
            if call.is_left_over and call not in self.inherited:
                self.inherited.append(call)
                code = "" if self.caller is None else call.code
                self.note(f"An earlier attempt did this, so it stands. {call.report}", code)

    def withhold(self, key: str) -> str | None:
        """Return what a failed attempt got from this very call, the first time that it is chosen."""
        results = [call.result for call in self.inherited if call.key == key and call.result is not None]
        if not results or key in self.withheld:
            return None
        self.withheld.add(key)
        return results[-1]

    async def children(self, toolkit: Toolkit) -> list[Microagent]:
        """Return the agents that this agent has created and that can work with these tools."""
        return await self.store.working_for(self.agent.id, web=toolkit.fetch is not None)

    async def fit(self, what: str, texts: Sequence[str], limit: int) -> list[str]:
        return await self.run.fit(what, texts, limit, about=self.request, favour_last=True)

    async def ask(self, role: str, prompt: str, output: object) -> Any:
        return await self.run.ask(role, prompt, output, owner=self.name)

    async def emit(self, kind: str, text: str = "", **data: Any) -> None:
        parent = None if self.caller is None else self.caller.name
        await self.run.emit(kind, self.name, text, parent=parent, **data)
