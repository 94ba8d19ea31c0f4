"""One agent's loop: run a tool, delegate, or answer."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from agency import Tool, ToolError
from agency._util.text import one_line, shorten, truncate_favouring_last
from agency.systems._arguments import arguments_for
from agency.systems._forms import Name, one_of, output_model
from agency.systems._repeats import Repeats, action_key
from agency.systems._tool_text import describe, unfenced
from agency.systems._toolkit import Toolkit
from agency.systems.microagents._agent_run import AgentRun
from agency.systems.microagents._race import Call
from agency.tools._results import as_text

_AGENTS_SHOWN = 40


@dataclass(frozen=True, kw_only=True)
class ActionLoop:
    prompt: Callable[..., str]
    delegate: Callable[[AgentRun, str, str], Awaitable[str]]
    toolkit: Toolkit
    conversation: Sequence[str]
    max_depth: int
    max_moves: int
    context_chars: int

    async def work(self, agent_run: AgentRun) -> None:
        """Let an agent act until it answers."""
        repeats = Repeats()
        for number in range(1, self.max_moves + 1):
            move = await self._choose_move(agent_run, number)
            while await self._is_overtaken(agent_run, move):
                move = await self._choose_move(agent_run, number)
            if move.action == "answer":
                agent_run.answer = move.input
                agent_run.transcript.append(f"Answered: {move.input}")
                await agent_run.emit("answer", move.input)
                return
            if move.action == "delegate":
                action = f"Delegated to {move.purpose}: {move.input}"
                result = await self.delegate(agent_run, one_line(move.purpose), move.input)
            else:
                action = f"Ran {move.action}: {move.input}"
                result = await self._use(agent_run, self.toolkit.tools[move.action], unfenced(move.input))
            nudge = f"\n{self.prompt('repeat')}" if repeats.add(action.strip(), result) else ""
            agent_run.transcript.append(f"{action}\n{result}{nudge}")

    async def last_answer(self, agent_run: AgentRun) -> str:
        """Ask for an answer after the steps have run out."""
        answer: str = (await self._ask(agent_run, ["answer"])).input
        return answer

    async def _choose_move(self, agent_run: AgentRun, number: int) -> Any:
        agent_run.run.step()
        if number == self.max_moves:
            return await self._ask(agent_run, ["answer"])
        tools = [] if agent_run.caller is None else list(self.toolkit.tools)
        may_delegate = len(agent_run.chain) < self.max_depth
        return await self._ask(agent_run, [*tools, *["delegate"] * may_delegate, "answer"])

    async def _ask(self, agent_run: AgentRun, actions: list[str]) -> Any:
        transcript = truncate_favouring_last(agent_run.transcript, self.context_chars // 2)
        conversation = list(self.conversation) if agent_run.caller is None else []
        children = await agent_run.children(self.toolkit)
        prompt = self.prompt(
            "move",
            prompt=agent_run.agent.prompt,
            conversation=truncate_favouring_last(
                conversation, self.context_chars - sum(map(len, transcript))
            ),
            request=agent_run.request,
            transcript=transcript,
            actions=actions,
            cannot_fetch=agent_run.agent.needs_web and not self.toolkit.code_can_fetch,
            tools=[describe(tool) for name, tool in self.toolkit.tools.items() if name in actions],
            agents=[child.purpose for child in children][:_AGENTS_SHOWN],
        )
        purpose = {"purpose": (Name, "")} if "delegate" in actions else {}
        return await agent_run.ask(
            "actor", prompt, output_model(action=one_of(actions), **purpose, input=str)
        )

    async def _is_overtaken(self, agent_run: AgentRun, move: Any) -> bool:
        """In a race, wait for the right to a side effect. Return whether others have had any meanwhile."""
        tool = self.toolkit.tools.get(move.action)
        if tool is None or not self.toolkit.has_side_effects(tool):
            return False
        news = [call for attempt in agent_run.attempts for call in await attempt.acquire()]
        agent_run.inherit(list(dict.fromkeys(news)))
        return bool(news)

    async def _use(self, agent_run: AgentRun, tool: Tool, text: str) -> str:
        agent_run.tool_calls += 1
        fetch = self.toolkit.fetch
        if fetch is not None and (tool is fetch or f"{fetch.name}(" in text):
            agent_run.used_web = True
        arguments = await arguments_for(
            agent_run.run, self.prompt, tool, text, task=agent_run.request, owner=agent_run.name
        )
        key = action_key(tool.name, arguments)
        attempts = agent_run.attempts if self.toolkit.has_side_effects(tool) else []
        for attempt in attempts:
            if (result := attempt.take_result(key)) is not None:
                await agent_run.emit("skipped", f"An earlier attempt made this call of {tool.name}.")
                return f"It was not run again. Its result in the earlier attempt: {result}"
        result, outcome = None, "It was interrupted, and may have taken effect."
        try:
            result = shorten(
                as_text(await agent_run.run.use(agent_run.name, tool, arguments)), tool.max_chars
            )
            outcome = f"Result: {result}"
        except ToolError as error:
            outcome = f"Error: {error}"
        finally:
            for attempt in attempts:
                attempt.record(Call(key, f"Ran {tool.name}: {text}\n{outcome}", result))
        return outcome
