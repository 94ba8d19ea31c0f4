"""Extracts a typed record from each text file in a folder, and prints them as lines of JSON.

Kill it and run it again: finished documents come from the cache, and the budget remembers what was spent.
Copies of it that share a --state folder also share one quota.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from agency import Agent, Budget, Cached, DiskCache, Quota, RateLimiting, Retrying, each
from agency.cli import open_model, run_script

LARGEST_DOCUMENT = 200_000


class Record(BaseModel):
    topic: str = Field(max_length=60)
    kind: Literal["complaint", "question", "order", "other"]
    urgent: bool


def read(path: Path) -> str:
    if path.stat().st_size > LARGEST_DOCUMENT:
        raise ValueError(f"It is larger than {LARGEST_DOCUMENT} bytes.")
    try:
        return path.read_text(encoding="utf-8-sig").strip()
    except UnicodeError:
        raise ValueError("It is not UTF-8 text. Save it as UTF-8.") from None


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).with_name("documents"))
    parser.add_argument("--model", help="provider:model")
    parser.add_argument("--state", type=Path, default=Path(".cache/extract"), help="for the cache and limits")
    parser.add_argument("--per-minute", type=int, default=500, help="the quota, in requests")
    parser.add_argument("--tokens", type=int, default=1_000_000, help="the budget, over all runs")
    parser.add_argument("--usd", type=float, help="a budget in dollars too")
    arguments = parser.parse_args()
    paths = sorted(path for path in arguments.folder.rglob("*") if path.suffix.lower() in (".txt", ".md"))
    if not paths:
        raise ValueError(f"There are no .txt or .md files in {arguments.folder}.")

    limits = arguments.state / "limits.db"
    budget = Budget(open_model(arguments.model), tokens=arguments.tokens, usd=arguments.usd, store=limits)
    quota = Quota(requests=arguments.per_minute, store=limits)
    client = Cached(Retrying(RateLimiting(budget, quota=quota)), DiskCache(arguments.state / "replies"))
    reader = Agent("reader", client=client)
    reader.system("Describe the message that you are given.")

    failures = 0
    async with client, each(reader, paths, prompt=read, output=Record, concurrency=16) as results:
        async for result in results:
            fields = {"error": str(result.error)} if result.error else result.value.model_dump()
            print(json.dumps({"file": str(result.item.relative_to(arguments.folder))} | fields), flush=True)
            failures += result.error is not None
        print(f"Over all runs: {budget.spent.calls} calls, {budget.spent.tokens} tokens.", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    run_script(main)
