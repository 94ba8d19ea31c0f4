"""ReAct: think, act, observe, until there is an answer."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from agency import (
    Agent,
    Delta,
    Event,
    Message,
    OutputError,
    Reply,
    Request,
    RequestError,
    StepLimitError,
    Tool,
    ToolCall,
    ToolSpec,
)
from agency._calls.found_tools import FOUND, names_found, runners_up_lines, runners_up_of
from agency._runtime.threads import in_thread_if_possible
from agency._runtime.workflows import in_workflow
from agency._turn.offered import offered_tools
from agency._turn.question import WHOLE_HISTORY
from agency._turn.teams.progress import decisions_for_turn, is_broken
from agency.config import Decision
from agency.messages import new_call_id
from agency.systems._arguments import ARGUMENTS, arguments_for
from agency.systems._forms import ShortText, Text, one_of, output_model
from agency.systems._react_text import Step, parse_step
from agency.systems._repeats import NUDGE, with_nudges
from agency.systems._room import keep_relevant
from agency.systems._run import GaveUp, Outcome, Run, System
from agency.systems._tool_text import as_arguments, describe_input
from agency.tools._long_results import READER_PROMPT, has_note, whole_of
from agency.tools.tool import as_tools

_TOOLS = """\
{% for tool in tools %}
- {{ tool.name }}: {{ tool.description }} Its input is {{ tool.input }}.
{% endfor %}
"""
PROMPTS = {
    "system": f"""\
Today is {{{{ today }}}}. Work out the answer to the user's question step by step. You have these tools:
{_TOOLS}
Start each entry on a new line with its tag. To use a tool, write this and then stop:
Thought: what you need to find out
Action: the tool's name
the tool's input, on the following lines

You will be given the result as an Observation. Never write one yourself. You may also note a Question, \
its Answer, or an Assumption. When you know the answer, write:
Final Answer: the answer""",
    "structured": f"""\
Today is {{{{ today }}}}. Work out the answer to the user's question step by step. You have these tools:
{_TOOLS}
In each step give a short thought, an action and its input. The action is a tool's name, and you will be \
given its result. Do with a tool whatever a tool can do, and never guess its result. When the work is \
done, the action is final_answer and the input is the answer.""",
    "question": "Question: {{ question }}",
    "observation": "Observation: {{ result }}",
    "found": f"You now have these tools too:\n{_TOOLS}",
    "continue": "Go on. Your next step must be an action or the final answer, in the form described.",
    "arguments": ARGUMENTS,
    "repeat": NUDGE,
    "last": """\
No step is left for this question: {{ question }}
{% if results %}
The observations were:
{{ results | join("\\n") }}
{% endif %}
Give your best answer to the question now, in words that the user can read.""",
}

_ORIGIN = "react"
_FINAL = "final_answer"
_MAX_IDLE_STEPS = 3
_QUOTED_CHARS = 2000


class ReAct(System):
    """Answers a question by using tools one at a time. It needs no tool calling from the model.

    Later runs on the same object are follow-up questions. The agent's `approve` and `memory` apply.
    Besides an agent's events, it reports `thought`. After three steps in a row with neither an action nor
    an answer, it gives up. At its step limit, one last call asks for the best answer so far.

    Args:
        agent: The agent to fork. Its own tools are offered too.
        tools: Functions or `Tool`s.
        structured: Makes each step structured output in place of tagged text, which a small model can follow.
        max_steps: The most steps in one run.
        on_event: A sync or async callable that gets each `Event`.
        prompts: Jinja texts to replace any of `agency.systems.react.PROMPTS`.
    """

    def __init__(
        self,
        agent: Agent,
        tools: Sequence[Tool | Callable[..., Any]] = (),
        *,
        structured: bool = False,
        max_steps: int = 15,
        on_event: Callable[[Event], object] | None = None,
        prompts: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(agent, PROMPTS, max_steps=max_steps, on_event=on_event, prompts=prompts)
        given = self.agent.fork(tools=tools).config.tools
        self.agent = self.agent.fork(tools=[*(t for t in self.agent.config.tools if t not in given), *given])
        self._structured = structured
        as_tools(self.agent.config.tools)  # Refuses handoffs and the vendor's tools.
        self._described = [_described(tool) for tool in offered_tools(self.agent.config, ())]
        self.history: Sequence[Message] = [*self.agent.messages, self._rules()]
        self._paused: tuple[Agent, _Steps] | None = None

    async def run(self, question: str) -> Outcome:
        """Work on a question until it is answered or a limit is reached."""
        run = self._start(question)
        steps = _Steps(run, structured=self._structured, accept_cut=self.agent.config.accept_cut)
        conversation = self.agent.config.conversation
        history = [self._rules() if message.origin == _ORIGIN else message for message in self.history]
        agent = run.fork(self.agent.name, client=steps, messages=history, conversation=conversation)
        with self._one_at_a_time():
            agent.listen(self.prompts.render("question", question=question))
            return await self._go_on(agent, steps, {})

    @property
    def awaiting(self) -> tuple[ToolCall, ...]:
        """The calls that a paused run waits on, as for an `Agent`."""
        return () if self._paused is None else self._paused[0].awaiting

    async def resume(self, *, decisions: Mapping[str, Decision] | None = None) -> Outcome:
        """Go on with a run that `Paused` ended. The waiting call is put to `approve` again.

        The steps, usage and events of the `Outcome` are those of the whole run.

        Args:
            decisions: As for `Agent.respond`.
        """
        with self._one_at_a_time():
            if self._paused is None:
                raise RequestError("This ReAct has no paused run to resume. Start one with run().")
            agent, steps = self._paused
            decided = decisions_for_turn(agent.messages, decisions)  # A wrong decision leaves it paused.
            return await self._go_on(agent, steps, decided)

    def _rules(self) -> Message:
        text = self.prompts.render("structured" if self._structured else "system", tools=self._described)
        return Message("system", text, origin=_ORIGIN)

    async def _go_on(self, agent: Agent, steps: "_Steps", decisions: Mapping[str, Decision]) -> Outcome:
        self._paused = None
        try:
            return await steps.run.outcome(self._work(agent, steps, decisions))
        finally:
            if agent.pending:
                self._paused = (agent, steps)
            self.history = agent.messages

    async def _work(self, agent: Agent, steps: "_Steps", decisions: Mapping[str, Decision]) -> str:
        try:
            return await self._take_steps(agent, steps, decisions)
        except StepLimitError:
            await steps.run.conclude(self._last_answer(agent, steps))
            raise

    async def _last_answer(self, agent: Agent, steps: "_Steps") -> str:
        """Ask for an answer at the step limit. A fork is asked, so that only the answer joins the history."""
        steps.is_last = True
        fork = agent.fork(on_event=None, conversation=agent.config.conversation)
        found = _results_for_last_question(agent.messages)
        results = await in_thread_if_possible(lambda: keep_relevant(found, _QUOTED_CHARS, steps.run.goal))
        text = self.prompts.render("last", question=steps.run.goal, results=results)
        fork.append(Message("user", text, origin="observation"))
        reply = await fork.respond(tool_choice="none", max_steps=1)
        answer = steps.latest.answer
        if answer is None and not self._structured and steps.latest.thought == reply.strip():
            answer = reply  # Asked so plainly, a model may write no tag at all.
        if answer:
            agent.append(fork.messages[-1])
        return answer or ""

    async def _take_steps(self, agent: Agent, steps: "_Steps", decisions: Mapping[str, Decision]) -> str:
        run, idle = steps.run, 0
        while run.steps_left or agent.pending:
            steps_before = run.steps_left
            try:  # The turn ends at the first step with no action.
                await agent.respond(max_steps=run.steps_left or 1, decisions=decisions)
            except OutputError as error:
                if not is_broken(agent.messages[-1]):
                    raise  # The error is from a memory's summary, and not from a step.
                steps.latest = Step(error.text)
            decisions = {}
            if steps.latest.answer is not None:
                return steps.latest.answer
            acted = steps_before - run.steps_left > 1
            idle = 1 if acted else idle + 1
            if idle == _MAX_IDLE_STEPS:
                raise GaveUp(f"{idle} steps in a row had neither an action nor an answer.")
            if run.steps_left:
                agent.append(Message("user", self.prompts.render("continue"), origin="observation"))
        raise StepLimitError("The run has used its max_steps.")


class _Steps:
    """A client that gives tool calling to a model without it, so that the agent's own loop runs the tools.

    On the way out, calls and results become plain text. On the way back, an action becomes a call.
    """

    def __init__(self, run: Run, *, structured: bool, accept_cut: bool) -> None:
        self.run = run
        self.client = run.client
        self.latest = Step("")
        self.is_last = False  # The call after the step limit, whose action is not run.
        self._structured = structured
        self._accept_cut = accept_cut

    async def complete(self, request: Request) -> Reply:
        if not any(message.origin == _ORIGIN for message in request.messages):
            return await self.client.complete(request)  # A memory is writing a summary.
        if not self.is_last:
            self.run.step()
        nudged = with_nudges(request.messages, self.run.prompts.render("repeat"))
        messages = [self._as_text(message, request.tools) for message in nudged]
        plain = replace(request, messages=messages, tools=(), tool_choice=None, sink=None)
        if self._structured:
            reply, step = await self._structured_step(plain, _actions(request))
        else:
            reply = await self.client.complete(plain)
            step = parse_step(reply.message.text)
            # A step that ends before the place where the reply was cut is still whole.
            is_broken = reply.finish != "stop" and step.text == reply.message.text.rstrip()
            if is_broken and not (reply.finish == "length" and self._accept_cut and step.answer):
                step = Step(step.text, step.thought)
            else:
                reply = replace(reply, finish="stop")
        self.latest = step
        if step.thought and not self.is_last:
            await self.run.emit("thought", self.run.name, step.thought)
        if request.sink is not None:
            await request.sink(Delta(f"{step.text}\n"))
        calls = [] if self.is_last else await self._calls(step, request)
        return replace(reply, message=Message("assistant", step.text, tool_calls=calls))

    async def _calls(self, step: Step, request: Request) -> list[ToolCall]:
        if step.action is None:
            return []
        tools = {t.name.lower(): t for t in request.tools} | {t.name: t for t in request.tools}
        tool = tools.get(step.action) or tools.get(step.action.lower())
        call_id = new_call_id(f"step_{len(request.messages)}", request.messages)
        if tool is None:
            return [ToolCall(call_id, step.action, json.dumps({"input": step.input}))]
        if not self._structured:
            return [ToolCall(call_id, tool.name, as_arguments(tool, step.input))]
        task = f"{self.run.goal}\n{step.thought}"
        results = [message.text for message in request.messages if message.role == "tool"]
        arguments = await arguments_for(
            self.run, tool, step.input, task=task, results=results, owner=self.run.name
        )
        return [ToolCall(call_id, tool.name, arguments)]

    def _as_text(self, message: Message, tools: Sequence[ToolSpec]) -> Message:
        if message.role == "tool":
            text, names = message.text, names_found(message)
            if found := [_described(tool) for tool in tools if tool.name in names]:
                text = self.run.prompts.render("found", tools=found)
                text = "\n".join([text, *runners_up_lines(runners_up_of(message))])
            elif has_note(text) and (
                reader := [_described(t) for t in tools if t.description == READER_PROMPT]
            ):
                text += "\n" + self.run.prompts.render("found", tools=reader)
            text = self.run.prompts.render("observation", result=text)
            return Message("user", text, attachments=message.attachments, origin="observation")
        return Message("assistant", message.text) if message.tool_calls else message

    async def _structured_step(self, request: Request, actions: list[str]) -> tuple[Reply, Step]:
        names = ("model", "max_tokens", "temperature", "stop", "params", "effort")
        options = {name: getattr(request, name) for name in names}
        asker = Agent(self.run.name, client=self.client, messages=request.messages, **options)
        asker._state.question = WHOLE_HISTORY  # noqa: SLF001  (the outer agent handles a refusal)
        try:
            chosen = await asker.respond(
                output=output_model(thought=ShortText, action=one_of(actions), input=Text)
            )
            text, is_final = asker.messages[-1].text, chosen.action == _FINAL
            step = Step(text, chosen.thought, None if is_final else chosen.action, chosen.input)
            if is_final:
                step = replace(step, answer=chosen.input.strip() or None)
        except OutputError as error:
            step = Step(error.text)
        return Reply(Message("assistant", step.text), usage=asker.usage), step


def _described(tool: ToolSpec) -> dict[str, str]:
    return {"name": tool.name, "description": tool.description, "input": describe_input(tool)}


def _results_for_last_question(messages: Sequence[Message]) -> list[str]:
    results: list[str] = []
    for message in messages:
        if message.role == "user" and message.origin is None:
            results = []
        elif message.role == "tool" and not message.is_error and message.origin != FOUND:
            # A workflow has no threads, and Temporal fails one that ranks megabytes without a pause.
            results.append(message.text if in_workflow() else whole_of(message) or message.text)
    return list(dict.fromkeys(results))


def _actions(request: Request) -> list[str]:
    names = [tool.name for tool in request.tools]
    if request.tool_choice in names:
        return [request.tool_choice]
    return {"required": names, "none": [_FINAL]}.get(request.tool_choice or "auto", [*names, _FINAL])
