"""One agent's loop: run a tool, delegate, or answer."""

import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from agency import Event, Tool, ToolError
from agency._util.text import one_line
from agency.systems._arguments import arguments_for
from agency.systems._forms import Name, ShortText, Text, one_of, output_model
from agency.systems._repeats import Repeats, action_key
from agency.systems._tool_text import describe, sole_parameter, unfenced
from agency.systems._toolkit import Toolkit
from agency.systems.microagents._agent_run import AgentRun
from agency.systems.microagents._prime import INPUT_IS, NEEDS, must_delegate, shortfall
from agency.systems.microagents._race import Call
from agency.tools import Python, Sandbox
from agency.tools._results import as_text

_AGENTS_SHOWN = 40


@dataclass(frozen=True, kw_only=True)
class ActionLoop:
    """`prompt` renders one of the system's prompts, and `delegate` has another agent answer a request."""

    prompt: Callable[..., str]
    delegate: Callable[[AgentRun, str, str], Awaitable[str]]
    toolkit: Toolkit
    conversation: Sequence[str]
    max_depth: int
    max_moves: int
    context_chars: int
    _approved_code: dict[str, str] = field(default_factory=dict)  # The running call's arguments, by agent.

    def on_event(self, event: Event) -> None:
        """Note the code that really runs, since `approve` may change what an agent wrote."""
        if event.kind == "tool_start" and event.text == self.toolkit.code.name:
            self._approved_code[event.agent] = event.data["arguments"]

    async def work(self, agent_run: AgentRun) -> None:
        """Let an agent act until it answers."""
        repeats = Repeats()
        for number in range(1, self.max_moves + 1):
            move = await self._choose_move(agent_run, number)
            if move.action == "answer":
                agent_run.answer = move.input
                if agent_run.caller is None:
                    agent_run.shortfall = shortfall(move, agent_run)
                agent_run.transcript.append(f"Answered: {move.input}")
                await agent_run.emit("answer", move.input)
                return
            code = ""
            if move.action == "delegate":
                action = f"Delegated to {move.purpose}: {move.input}"
                result = await self.delegate(agent_run, one_line(move.purpose), move.input)
                agent_run.findings.append(f"{action}\n{result}")
            else:
                action = f"Ran {move.action}: {move.input}"
                tool = self.toolkit.tools[move.action]
                result, code = await self._use(agent_run, tool, unfenced(move.input))
            nudge = f"\n{self.prompt('repeat')}" if repeats.add(action.strip(), result) else ""
            agent_run.note(f"{action}\n{result}{nudge}", code)

    async def last_answer(self, agent_run: AgentRun) -> str:
        """Ask for an answer after the steps have run out."""
        agent_run.inherit_calls()
        answer: str = (await self._ask(agent_run, ["answer"])).input
        return answer

    async def _choose_move(self, agent_run: AgentRun, number: int) -> Any:
        """Ask for a move. Once in a run, the prime agent's answer is sent back if it leaves work undone."""
        actions = ["answer"]
        if number < self.max_moves:
            tools = [] if agent_run.caller is None else list(self.toolkit.tools)
            delegate = ["delegate"] if len(agent_run.chain) < self.max_depth else []
            actions = [*tools, *delegate, "answer"]
        agent_run.inherit_calls()
        agent_run.run.step()
        move = await self._ask(agent_run, actions)
        may_send_back = agent_run.caller is None and "delegate" in actions and not agent_run.was_sent_back
        if may_send_back and move.action == "answer" and must_delegate(move, agent_run):
            agent_run.was_sent_back = True
            agent_run.run.step()
            return await self._ask(agent_run, ["delegate"])
        return move

    async def _ask(self, agent_run: AgentRun, actions: list[str]) -> Any:
        is_prime = agent_run.caller is None
        transcript = await agent_run.fit("an agent's work", agent_run.transcript, self.context_chars // 2)
        room = self.context_chars - sum(map(len, transcript))
        conversation = (
            await agent_run.fit("the conversation", list(self.conversation), room) if is_prime else []
        )
        children = await agent_run.children(self.toolkit)
        prompt = self.prompt(
            "move",
            prompt=agent_run.agent.prompt,
            code=agent_run.agent.code,
            is_prime=is_prime,
            conversation=conversation,
            request=agent_run.request,
            transcript=transcript,
            actions=actions,
            cannot_fetch=agent_run.agent.needs_web and not self.toolkit.code_can_fetch,
            tools=describe(tool for name, tool in self.toolkit.tools.items() if name in actions),
            agents_tools=list(self.toolkit.tools),
            agents=[child.purpose for child in children][:_AGENTS_SHOWN],
        )
        fields: dict[str, Any] = {"thought": (ShortText, "")}
        if is_prime and "delegate" in actions and not agent_run.delegated:
            fields["needs"] = NEEDS
        fields["action"] = one_of(actions)
        if "delegate" in actions:
            fields["purpose"] = (Name, "")
        fields["input"] = Text
        if is_prime and "answer" in actions:
            fields["input_is"] = INPUT_IS
        return await agent_run.ask("actor", prompt, output_model(**fields))

    async def _use(self, agent_run: AgentRun, tool: Tool, text: str) -> tuple[str, str]:
        """Return the call's outcome, and the Python that it ran without an error, if any."""
        agent_run.tool_calls += 1
        fetch = self.toolkit.fetch
        if fetch is not None and (tool is fetch or f"{fetch.name}(" in text):
            agent_run.used_web = True
        results = await agent_run.fit("an agent's work", agent_run.transcript, self.context_chars // 2)
        arguments = await arguments_for(
            agent_run.run, tool, text, task=agent_run.request, results=results, owner=agent_run.name
        )
        key = action_key(tool.name, arguments)
        if (earlier := agent_run.withhold(key)) is not None:
            await agent_run.emit("skipped", f"An earlier attempt made this call of {tool.name}.")
            return self.prompt("withheld", result=earlier), ""
        result, code, outcome = None, "", "It was interrupted, and may have taken effect."
        try:
            run, about = agent_run.run, agent_run.request
            whole = as_text(await run.use(agent_run.name, tool, arguments, about=about))
            result = await run.fit_text(f"a result of {tool.name}", whole, tool.max_chars, about=about)
            outcome = f"Result: {result}"
            if tool is self.toolkit.code and isinstance(tool, Sandbox | Python):
                code = json.loads(self._approved_code[agent_run.name])[sole_parameter(tool)]
        except ToolError as error:
            outcome = f"Error: {error}"
        finally:
            self._approved_code.pop(agent_run.name, None)
            report = f"Ran {tool.name}: {text}\n{outcome}"
            if self.toolkit.has_side_effects(tool):
                agent_run.calls.append(Call(key, report, result, agent_run.attempts, code))
            else:
                agent_run.findings.append(report)
        return outcome, code
