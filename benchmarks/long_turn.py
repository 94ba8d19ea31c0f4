"""Prices a turn of 200 tool steps on Anthropic's format, with a simulated prompt cache.

The baseline is a plain sliding window with no cache, which pays the plain price for every token.
"""

import asyncio
import dataclasses
import functools
import hashlib
import json
import random

from agency import Agent, CompactingMemory, Message, Reply, TokenBufferMemory, Tool, ToolCall, estimate_tokens
from agency.providers import Anthropic
from agency.providers._wire.forecast import Forecast
from agency.testing import FakeServer

STEPS = 200
CASES = [(100_000, 2000), (100_000, 5000), (100_000, 8000), (20_000, 2000)]  # The limit, and each result.
READ, WRITE, OUTPUT = 0.1, 1.25, 5.0  # Against a plain input token.
LOOK_BACK = 20
BLOCK_TOKENS = 4
UNREAD_FIELDS = ("type", "id", "tool_use_id", "signature")
TASK = "Read each of the 200 reports in turn, and then say which month was the worst."
WORDS = "the ship left port with grain and came back late after a storm had torn its sails".split()  # noqa: SIM905
MEMORIES = {
    "`TokenBufferMemory`": TokenBufferMemory,
    "with `trim_to=0.5`": functools.partial(TokenBufferMemory, trim_to=0.5),
    "`CompactingMemory`": CompactingMemory,
}
COLUMNS = ["Limit / result", "Memory", "Tokens sent", "Cost, marked", "Cost, automatic", "Thinking sent back"]


async def take_turn(url, memory, tokens, has_cache):
    def read_report(number: int) -> str:
        """Return a report."""
        return " ".join(random.Random(number).choices(WORDS, k=tokens))

    tool = Tool.from_function(read_report, max_chars=10**6)
    async with Anthropic(base_url=url, api_key="none", model="bench") as client:
        if has_cache:
            # By default only Anthropic's own host gets marks, and this server stands in for that host.
            client._target = dataclasses.replace(client._target, forecast=Forecast())  # noqa: SLF001
        agent = Agent("a", client=client, tools=[tool], memory=memory, max_steps=STEPS + 1)
        agent.system("You audit shipping reports.")
        agent.listen(TASK)
        assert await agent.respond() == "March."


class Bill:
    """Plays the model, and prices each request, those for summaries too, with and without a cache.

    Attributes:
        plain: The cost with no cache.
        marked: The cost where, as on Anthropic, only a marked prefix is kept, and is found from a later mark.
        automatic: The cost where every prefix of every request is kept.
    """

    def __init__(self):
        self.steps = self.sent = self.with_thinking = 0
        self.plain = self.marked = self.automatic = 0.0
        self._marked_prefixes, self._all_prefixes = set(), {b""}

    def __call__(self, received):
        body = received.body
        self._price(body)
        if "tools" not in body:  # The memory asks for a summary.
            message = Message("assistant", " ".join(WORDS * 60))
        else:
            assert body["messages"][0]["content"][0]["text"] == TASK
            replies = [turn for turn in body["messages"] if turn["role"] == "assistant"]
            self.with_thinking += bool(replies) and replies[-1]["content"][0]["type"] == "thinking"
            self.steps += 1
            call = ToolCall(f"call_{self.steps}", "read_report", json.dumps({"number": self.steps}))
            message = Message("assistant", reasoning="I need the next one.", tool_calls=[call])
            message = message if self.steps <= STEPS else Message("assistant", "March.")
        written = OUTPUT * estimate_tokens(message.text or str(message.tool_calls))
        self.plain += written
        self.marked += written
        self.automatic += written
        return Reply(message, finish="tool_calls" if message.tool_calls else "stop")

    def _price(self, body):
        system = body.get("system", [])
        blocks = [*body.get("tools", []), *([{"text": system}] if isinstance(system, str) else system)]
        blocks += [block for turn in body["messages"] for block in turn["content"]]
        prefixes, sizes, marks = [b""], [0], []
        for place, block in enumerate(blocks, start=1):
            if block.pop("cache_control", None):
                marks.append(place)
            text = json.dumps(block)
            prefixes.append(hashlib.sha256(prefixes[-1] + text.encode()).digest())
            sizes.append(sizes[-1] + count_tokens(text))
        total = sizes[-1]
        self.sent += total
        self.plain += total

        read = max(size for prefix, size in zip(prefixes, sizes, strict=True) if prefix in self._all_prefixes)
        self._all_prefixes.update(prefixes)
        self.automatic += READ * read + WRITE * (total - read)

        searched = [place for mark in marks for place in range(max(1, mark - LOOK_BACK), mark + 1)]
        read = max(
            (sizes[place] for place in searched if prefixes[place] in self._marked_prefixes), default=0
        )
        cached = sizes[max(marks, default=0)]
        self._marked_prefixes.update(prefixes[mark] for mark in marks)
        self.marked += READ * read + WRITE * (cached - read) + (total - cached)


@functools.cache
def count_tokens(block):
    """Count what a model reads of a block, which is its values and not the JSON around them."""
    values = [value for name, value in json.loads(block).items() if name not in UNREAD_FIELDS]
    return BLOCK_TOKENS + sum(estimate_tokens(str(value)) for value in values)


def measure(memory, tokens, *, has_cache):
    bill = Bill()
    with FakeServer(default=bill) as server:
        asyncio.run(take_turn(server.url, memory, tokens, has_cache))
    assert bill.steps == STEPS + 1
    return bill


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def main():
    print_row(*COLUMNS)
    print_row(*["---"] * len(COLUMNS))
    for limit, tokens in CASES:
        baseline = measure(TokenBufferMemory(limit), tokens, has_cache=False)
        rows = [("Sliding window, no cache", baseline, [baseline.plain, baseline.plain])]
        for name, make_memory in MEMORIES.items():
            bill = measure(make_memory(limit), tokens, has_cache=True)
            rows.append((name, bill, [bill.marked, bill.automatic]))
        for name, bill, costs in rows:
            print_row(
                f"{limit:,} / {tokens:,}",
                name,
                f"{bill.sent / 1e6:.1f} M",
                *(f"{cost / baseline.plain:.2f}" for cost in costs),
                f"{bill.with_thinking / STEPS:.0%}",
            )


if __name__ == "__main__":
    main()
