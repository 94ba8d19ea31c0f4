"""Each library, used as its own documentation shows, with tracing off.

A contender is a function of the base URL. It returns two functions:

- `prepare(pairs)` makes the library's own form of a history of (role, text) pairs. It is not timed.
- `await turn(history, text, stream)` takes one turn, and returns the answer and the longer history.
"""

import json
import tempfile
from functools import partial
from pathlib import Path

MODEL, KEY = "bench", "none"


def on_dicts(complete, message=lambda role, text: {"role": role, "content": text}):
    """Make a contender of `await complete(messages, stream)`."""

    async def turn(history, text, stream):
        messages = [*history, message("user", text)]
        answer = await complete(messages, stream)
        return answer, [*messages, message("assistant", answer)]

    return lambda pairs: [message(role, text) for role, text in pairs], turn


def bare_aiohttp(url, path, body, read, read_event):
    """The floor. `path` and `body` make the request, and the two readers find the text."""
    import aiohttp

    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=1000))

    async def complete(messages, stream):
        async with session.post(url + path(stream), json=body(messages, stream)) as response:
            if not stream:
                return read(await response.json())
            events = [json.loads(line[6:]) async for line in response.content if line.startswith(b"data: {")]
            return "".join(map(read_event, events))

    return complete


def bare_chat(url):
    return on_dicts(
        bare_aiohttp(
            url,
            lambda stream: "/chat/completions",
            lambda messages, stream: {"model": MODEL, "messages": messages, "stream": stream},
            lambda body: body["choices"][0]["message"]["content"],
            lambda event: (event["choices"][0]["delta"].get("content") or "") if event["choices"] else "",
        )
    )


def bare_responses(url):
    return on_dicts(
        bare_aiohttp(
            url,
            lambda stream: "/responses",
            lambda messages, stream: {"model": MODEL, "input": messages, "stream": stream},
            lambda body: body["output"][0]["content"][0]["text"],
            lambda event: event.get("delta", ""),
        )
    )


def bare_anthropic(url):
    return on_dicts(
        bare_aiohttp(
            url,
            lambda stream: "/messages",
            lambda messages, stream: {
                "model": MODEL,
                "max_tokens": 8192,
                "messages": messages,
                "stream": stream,
            },
            lambda body: body["content"][0]["text"],
            lambda event: event["delta"]["text"] if event["type"] == "content_block_delta" else "",
        )
    )


def bare_gemini(url):
    def text_of(body):
        parts = body["candidates"][0]["content"]["parts"]
        return parts[0]["text"] if parts else ""

    def content(role, text):
        return {"role": "model" if role == "assistant" else role, "parts": [{"text": text}]}

    complete = bare_aiohttp(
        url,
        lambda stream: f"/models/{MODEL}:{'streamGenerateContent?alt=sse' if stream else 'generateContent'}",
        lambda contents, stream: {"contents": contents},
        text_of,
        text_of,
    )
    return on_dicts(complete, content)


def bare_provider(new_provider):
    return new_provider()


def three_wrappers(new_provider):
    from agency import Cached, MemoryCache, RateLimiting, Retrying

    return Cached(Retrying(RateLimiting(new_provider(), per_second=1e6)), MemoryCache())


def logged(new_provider):
    """A model that `genai-prices` lists, since the log prices each call."""
    from agency import Logged

    provider = new_provider()
    provider.model = "gpt-6-luna"
    return Logged(provider, Path(tempfile.mkdtemp()) / "turns.db")


def production_stack(new_provider):
    """The stack of docs/production.md, with limits that are never reached."""
    from agency import Budget, Cached, DiskCache, Fallback, Quota, RateLimiting, Retrying, Traced

    folder = Path(tempfile.mkdtemp())  # run.py gives its workers a TMPDIR that it removes.
    store = folder / "limits.db"

    def guarded(name):
        quota = Quota(requests=10**9, tokens=10**12, per=60, store=store, name=name)
        return Retrying(RateLimiting(new_provider(), quota=quota), attempts=3, deadline=120)

    chain = Fallback(guarded("first"), guarded("second"))
    budget = Budget(chain, usd=10**6, prices={MODEL: (1, 5)}, period="month", store=store)
    return Traced(Cached(budget, DiskCache(folder / "replies"), ttl=86_400))


def agency(url, provider="openai", stack=bare_provider, **arguments):
    from itertools import count

    from agency import Agent, Message
    from agency.providers import connect

    client = stack(partial(connect, f"{provider}:{MODEL}", base_url=url, api_key=KEY, **arguments))
    samples = count()  # Makes every call a cache miss.

    async def turn(history, text, stream):
        agent, pieces = Agent("bench", client=client, messages=history), []
        agent.listen(text)
        answer = await agent.respond(stream=pieces.append if stream else None, sample=next(samples))
        return "".join(pieces) if stream else answer, agent.messages

    return lambda pairs: [Message(role, text) for role, text in pairs], turn


def chat_completions(create):
    async def complete(messages, stream):
        if not stream:
            return (await create(messages=messages)).choices[0].message.content
        chunks = await create(messages=messages, stream=True)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks if chunk.choices])

    return on_dicts(complete)


def openai_sdk(url):
    from openai import AsyncOpenAI

    return chat_completions(
        partial(AsyncOpenAI(base_url=url, api_key=KEY).chat.completions.create, model=MODEL)
    )


def openai_sdk_on_aiohttp(url):
    from openai import AsyncOpenAI, DefaultAioHttpClient

    client = AsyncOpenAI(base_url=url, api_key=KEY, http_client=DefaultAioHttpClient())
    return chat_completions(partial(client.chat.completions.create, model=MODEL))


def sdk_transport(url):
    """Ready requests, handed to the SDK's transport: all that agency stands on, and none of agency."""
    import httpx2
    from openai import DefaultAioHttpClient

    client = DefaultAioHttpClient(limits=httpx2.Limits(max_connections=1000, keepalive_expiry=15))
    address, headers = httpx2.URL(f"{url}/chat/completions"), {"content-type": "application/json"}

    async def complete(messages, stream):
        body = json.dumps({"model": MODEL, "messages": messages, "stream": stream}).encode()
        request = httpx2.Request("POST", address, headers=headers, stream=httpx2.ByteStream(body))
        request.read()
        response = await client.send(request, stream=True)
        if not stream:
            return json.loads(await response.aread())["choices"][0]["message"]["content"]
        events = [json.loads(e.data) async for e in httpx2.EventSource(response) if e.data != "[DONE]"]
        return "".join(c["delta"].get("content") or "" for event in events for c in event["choices"])

    return on_dicts(complete)


def openai_sdk_responses(url):
    from openai import AsyncOpenAI

    create = partial(AsyncOpenAI(base_url=url, api_key=KEY).responses.create, model=MODEL)

    async def complete(messages, stream):
        if not stream:
            return (await create(input=messages)).output_text
        events = await create(input=messages, stream=True)
        return "".join([event.delta async for event in events if event.type == "response.output_text.delta"])

    return on_dicts(complete)


def anthropic_sdk(url):
    from anthropic import AsyncAnthropic

    client = AsyncAnthropic(base_url=url.removesuffix("/v1"), api_key=KEY, open_telemetry=False)
    create = partial(client.messages.create, model=MODEL, max_tokens=8192)

    async def complete(messages, stream):
        if not stream:
            return (await create(messages=messages)).content[0].text
        events = await create(messages=messages, stream=True)
        return "".join([event.delta.text async for event in events if event.type == "content_block_delta"])

    return on_dicts(complete)


def pydantic_ai(url):
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, UserPromptPart
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    agent = Agent(OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key=KEY)), name="bench")

    def prepare(pairs):
        return [
            ModelRequest([UserPromptPart(text)]) if role == "user" else ModelResponse([TextPart(text)])
            for role, text in pairs
        ]

    async def turn(history, text, stream):
        if not stream:
            result = await agent.run(text, message_history=history)
            return result.output, result.all_messages()
        async with agent.run_stream(text, message_history=history) as result:
            pieces = [piece async for piece in result.stream_text(delta=True, debounce_by=None)]
        return "".join(pieces), result.all_messages()

    return prepare, turn


def openai_agents(url):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
    from openai import AsyncOpenAI

    set_tracing_disabled(True)
    agent = Agent(
        name="bench", model=OpenAIChatCompletionsModel(MODEL, AsyncOpenAI(base_url=url, api_key=KEY))
    )

    async def complete(messages, stream):
        if not stream:
            return (await Runner.run(agent, messages)).final_output
        events = Runner.run_streamed(agent, messages).stream_events()
        raw = [event.data async for event in events if event.type == "raw_response_event"]
        return "".join(event.delta for event in raw if event.type == "response.output_text.delta")

    return on_dicts(complete)


def langchain(url):
    from langchain_core.messages import AIMessage, HumanMessage
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL, base_url=url, api_key=KEY, use_responses_api=False)

    async def turn(history, text, stream):
        messages = [*history, HumanMessage(text)]
        if stream:
            reply = AIMessage("".join([chunk.content async for chunk in model.astream(messages)]))
        else:
            reply = await model.ainvoke(messages)
        return reply.content, [*messages, reply]

    return lambda pairs: [(HumanMessage if role == "user" else AIMessage)(text) for role, text in pairs], turn


def litellm(url):
    import litellm

    litellm.telemetry = False
    return chat_completions(partial(litellm.acompletion, model=f"openai/{MODEL}", api_base=url, api_key=KEY))


# The name, the distribution whose version is reported, and the contender.
CONTENDERS = {
    "aiohttp": ("aiohttp", bare_chat),
    "SDK's transport alone": ("openai", sdk_transport),
    "agency": ("agency-llm", agency),
    "openai SDK": ("openai", openai_sdk),
    "openai SDK on aiohttp": ("openai", openai_sdk_on_aiohttp),
    "pydantic-ai": ("pydantic-ai-slim", pydantic_ai),
    "openai-agents": ("openai-agents", openai_agents),
    "LangChain": ("langchain-openai", langchain),
    "LiteLLM": ("litellm", litellm),
    "agency, wrapped": ("agency-llm", partial(agency, stack=three_wrappers)),
    "agency, production": ("agency-llm", partial(agency, stack=production_stack)),
    "agency, logged": ("agency-llm", partial(agency, stack=logged)),
    "aiohttp, Responses": ("aiohttp", bare_responses),
    "agency, Responses": ("agency-llm", partial(agency, api="responses")),
    "openai SDK, Responses": ("openai", openai_sdk_responses),
    "aiohttp, Anthropic": ("aiohttp", bare_anthropic),
    "agency, Anthropic": ("agency-llm", partial(agency, provider="anthropic")),
    "anthropic SDK": ("anthropic", anthropic_sdk),
    "aiohttp, Gemini": ("aiohttp", bare_gemini),
    "agency, Gemini": ("agency-llm", partial(agency, provider="gemini")),
}
