"""A turn of 20 tool steps with 20 tools, on Responses with encrypted reasoning.

A contender is a function of the base URL. It returns `await turn()`, which gives the answer.
"""

from contenders import KEY

MODEL = "gpt-5.5"  # pydantic-ai sends reasoning back only to a model that it knows to reason.
STEPS = 20
QUESTION = "Look up each of the accounts."
RESULT = "Some ordinary words. " * 50


def make_tool(number):
    async def look_up(account: str, fields: list[str], limit: int) -> str:
        """Look up an account in one of the company's registers.

        Args:
            account: The account's number.
            fields: The fields to return.
            limit: The most rows to return.
        """
        return RESULT

    look_up.__name__ = f"look_up_{number}"
    return look_up


TOOLS = [make_tool(number) for number in range(STEPS)]


def agency(url):
    from agency import Agent
    from agency.providers import OpenAI

    client = OpenAI(base_url=url, api_key=KEY, model=MODEL, api="responses")
    template = Agent("bench", client=client, tools=TOOLS, max_steps=STEPS + 1)

    async def turn():
        agent = template.fork()
        agent.listen(QUESTION)
        return await agent.respond()

    return turn


def pydantic_ai(url):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIResponsesModel(MODEL, provider=OpenAIProvider(base_url=url, api_key=KEY))
    agent = Agent(model, name="bench", tools=TOOLS)

    async def turn():
        return (await agent.run(QUESTION)).output

    return turn


def openai_agents(url):
    from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
    from openai import AsyncOpenAI

    set_tracing_disabled(True)
    model = OpenAIResponsesModel(MODEL, AsyncOpenAI(base_url=url, api_key=KEY))
    agent = Agent(name="bench", model=model, tools=[function_tool(tool) for tool in TOOLS])

    async def turn():
        return (await Runner.run(agent, QUESTION, max_turns=STEPS + 1)).final_output

    return turn


TOOL_CONTENDERS = {"agency": agency, "pydantic-ai": pydantic_ai, "openai-agents": openai_agents}
