"""A support team behind a chat front end. It needs a model with tool calling, and the extra `serving`.

    python examples/support_chat.py --model openai:gpt-6-luna
    curl -N localhost:8000/ai-sdk -H 'X-User: acme/ann' --json '{"id": "c1", "messages":
        [{"id": "m1", "role": "user", "parts": [{"type": "text", "text": "Please refund my kettle."}]}]}'

A triage agent hands each customer to billing or to repairs. A refund waits for approval, and each tenant has
a monthly cap. X-User, which is TENANT/NAME, stands for your own authentication: do not expose this as it is.
"""

import argparse
import sqlite3
from functools import cache

import uvicorn

from agency import Agent, Budget, Client, Conversations, TokenBufferMemory, Tool, ToolError
from agency.cli import open_model, run_script
from agency.serving import chat_app

ORDERS = """
CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, user TEXT, item TEXT, refunded INTEGER DEFAULT 0);
INSERT OR IGNORE INTO orders (id, user, item) VALUES (1, 'acme/ann', 'kettle'), (2, 'zenith/bo', 'lamp');
"""
GUIDES = "If a kettle switches off early, descale it with vinegar. If a lamp flickers, tighten the bulb."


def team(client: Client, shop: sqlite3.Connection, user: str) -> Agent:
    async def list_orders() -> list[tuple[int, str, int]]:
        """List the customer's orders: the id, the item, and whether it was refunded."""
        return shop.execute("SELECT id, item, refunded FROM orders WHERE user = ?", [user]).fetchall()

    async def refund(order: int) -> str:
        """Refund one of the customer's orders, by its id."""
        query = "UPDATE orders SET refunded = 1 WHERE id = ? AND user = ? AND NOT refunded"
        if not shop.execute(query, [order, user]).rowcount:
            raise ToolError("The customer has no such order, or it was already refunded.")
        return "Refunded."

    refunds = Tool.from_function(refund, needs_approval=True)
    billing = Agent("billing", client=client, tools=[list_orders, refunds])
    billing.system("You handle a shop's payments and refunds. Look up the customer's orders before you act.")
    repairs = Agent("repairs", client=client, tools=[list_orders])
    repairs.system(f"You help customers to mend what they bought. {GUIDES}")
    handoffs = [billing.as_handoff("For payments and refunds."), repairs.as_handoff("For a faulty item.")]
    triage = Agent("triage", client=client, tools=handoffs, memory=TokenBufferMemory(8000))
    triage.system("You greet a shop's customers, and hand each to the right specialist.")
    return triage


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="provider:model")
    parser.add_argument("--store", default="support.db", help="a file or a postgresql:// URL")
    parser.add_argument("--cap", type=float, default=20, help="each tenant's dollars for a month")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    model, shop = open_model(arguments.model), sqlite3.connect("orders.db", isolation_level=None)
    shop.executescript(ORDERS)

    @cache
    def capped(tenant: str) -> Client:
        return Budget(model, usd=arguments.cap, period="month", store=arguments.store, name=tenant)

    app = chat_app(
        lambda user: team(capped(user.partition("/")[0]), shop, user),
        Conversations(arguments.store),
        user=lambda request: request.headers.get("X-User"),
    )
    await uvicorn.Server(uvicorn.Config(app, port=arguments.port, timeout_graceful_shutdown=5)).serve()


if __name__ == "__main__":
    run_script(main)
