"""The agents that wrote tests/stored/0.3. Stored calls refer to their names, which must not change."""

from dataclasses import replace

from agency import Agent, Batched, Budget, Fallback, Tool
from agency.providers import OpenAI

from support.helpers import Passing

TERMS = "".join(f"Clause {number}.\n" for number in range(100))


def shop(client, refunded, **options):
    """Triage hands off to billing, whose helper is a clerk. A refund needs approval."""

    def terms() -> str:
        """Show the terms."""
        return TERMS

    def refund(euros: int) -> str:
        """Pay back."""
        refunded.append(euros)
        return f"Refunded {euros} €."

    clerk = Agent("clerk", client=client, tools=[Tool.from_function(refund, needs_approval=True)])
    tools = [Tool.from_function(terms, max_chars=200, keep_result=True), clerk.as_tool("Refunds.")]
    billing = Agent("billing", client=client, tools=tools)
    return Agent("triage", client=client, tools=[billing.as_handoff("Payments.")], **options)


class Seeded(Passing):
    async def complete(self, request):
        return await self.client.complete(replace(request, params={"seed": 7}))


def budgeted_batches(folder):
    """A stored budget around two batch clients, of which the second gets changed requests."""
    first, second = (
        Batched(OpenAI(base_url="http://127.0.0.1:9/v1", model=model), store=folder / "batches.db", poll=0.01)
        for model in ("first", "second")
    )
    return Budget(Fallback(first, Seeded(second)), tokens=9000, store=folder / "batch-limits.db")
