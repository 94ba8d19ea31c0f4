"""A support chat as a web service. It needs a model with tool calling, and `pip install fastapi uvicorn`.

    python examples/support_chat.py --model openai:gpt-6-luna
    curl -N localhost:8000/chat -H 'X-User: demo' --json '{"text": "Please refund my order 1."}'
    curl -N localhost:8000/decide -H 'X-User: demo' --json '{"calls": {"THE_CALL_ID": true}}'

Answers are server-sent events. X-User stands for your own authentication: do not expose this as it is.
"""

import argparse
import json
import logging
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated

import uvicorn
from fastapi import Depends, FastAPI, Header, HTTPException
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from agency import (
    AgencyError,
    Agent,
    Client,
    Message,
    Paused,
    Retrying,
    TokenBufferMemory,
    ToolCall,
    ToolError,
)
from agency.cli import open_model, run_script

SCHEMA = """
CREATE TABLE IF NOT EXISTS histories (user TEXT PRIMARY KEY, messages TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, user TEXT, item TEXT, refunded INTEGER DEFAULT 0);
INSERT OR IGNORE INTO orders (id, user, item) VALUES (1, 'demo', 'kettle'), (2, 'other', 'lamp');
"""
RULES = Message("system", "You are a shop's support agent. Look up the customer's orders before you act.")


async def list_orders(database: sqlite3.Connection, user: str) -> list[dict[str, object]]:
    """List the customer's orders."""
    rows = database.execute("SELECT id, item, refunded FROM orders WHERE user = ?", [user])
    return [{"id": number, "item": item, "refunded": bool(refunded)} for number, item, refunded in rows]


async def refund(database: sqlite3.Connection, user: str, order: int) -> str:
    """Refund one of the customer's orders, by its id."""
    query = "UPDATE orders SET refunded = 1 WHERE id = ? AND user = ? AND NOT refunded"
    if not database.execute(query, [order, user]).rowcount:
        raise ToolError("The customer has no such order, or it was already refunded.")
    return "Refunded."


class Said(BaseModel):
    text: str = Field(min_length=1, max_length=4000)


class Decided(BaseModel):
    calls: dict[str, bool]


def create_app(client: Client, path: str) -> FastAPI:
    database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    database.executescript(SCHEMA)
    memory = TokenBufferMemory(8000)
    busy: set[str] = set()

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        yield
        database.close()

    async def users_agent(x_user: Annotated[str, Header()]) -> AsyncIterator[Agent]:
        """Load the user's agent for one request, and store its history however the request ends."""
        if x_user in busy:
            raise HTTPException(409, "Your last message is still being answered.")
        row = database.execute("SELECT messages FROM histories WHERE user = ?", [x_user]).fetchone()
        agent = Agent(
            "support",
            client=client,
            messages=[Message.from_dict(item) for item in json.loads(row[0])] if row else [RULES],
            tools=[partial(list_orders, database, x_user), partial(refund, database, x_user)],
        )
        busy.add(x_user)
        try:
            yield agent
        finally:
            busy.remove(x_user)
            messages = json.dumps([message.to_dict() for message in agent.messages])
            database.execute("REPLACE INTO histories VALUES (?, ?)", [x_user, messages])

    async def turn(agent: Agent, decisions: dict[str, bool]) -> AsyncIterator[str]:
        def approve(call: ToolCall) -> bool:
            if call.name != "refund":
                return True
            if call.id not in decisions:
                raise Paused
            return decisions.pop(call.id)

        try:
            # If the client disconnects, leaving this block cancels the turn.
            async with agent.events(approve=approve, memory=memory) as events:
                async for event in events:
                    if event.kind in ("text", "tool_start", "tool_end"):
                        yield frame(event.to_dict())
            yield frame({"kind": "done"})
        except Paused:
            yield frame({"kind": "approval", "calls": [call.to_dict() for call in agent.pending]})
        except AgencyError as error:
            logging.error("A turn failed: %s", error)
            yield frame({"kind": "error", "text": type(error).__name__})

    app = FastAPI(lifespan=lifespan)

    @app.post("/chat")
    async def chat(said: Said, agent: Annotated[Agent, Depends(users_agent)]) -> StreamingResponse:
        agent.listen(said.text)
        return StreamingResponse(turn(agent, {}), media_type="text/event-stream")

    @app.post("/decide")
    async def decide(decided: Decided, agent: Annotated[Agent, Depends(users_agent)]) -> StreamingResponse:
        if not agent.pending:
            raise HTTPException(409, "Nothing is waiting for a decision.")
        return StreamingResponse(turn(agent, decided.calls), media_type="text/event-stream")

    return app


def frame(data: dict[str, object]) -> str:
    return f"data: {json.dumps(data)}\n\n"


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="provider:model")
    parser.add_argument("--database", default="support.db")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    app = create_app(Retrying(open_model(arguments.model)), arguments.database)
    await uvicorn.Server(uvicorn.Config(app, port=arguments.port)).serve()


if __name__ == "__main__":
    run_script(main)
