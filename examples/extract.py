"""Extracts a typed record from each text file in a folder, and prints them as lines of JSON.

Kill it and run it again: finished documents come from the cache, and the budget remembers what was spent.
Copies of it that share a --state folder also share one quota.
"""

import argparse
import asyncio
import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field
from rich.console import Console
from rich.progress import Progress

from agency import (
    AgencyError,
    Agent,
    AuthError,
    BillingError,
    Budget,
    BudgetError,
    Cached,
    DiskCache,
    Quota,
    RateLimiting,
    Retrying,
)
from agency.cli import open_model, run_script

WORKERS = 16
LARGEST_DOCUMENT = 200_000


class Record(BaseModel):
    topic: str = Field(max_length=60)
    kind: Literal["complaint", "question", "order", "other"]
    urgent: bool


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).with_name("documents"))
    parser.add_argument("--model", help="provider:model")
    parser.add_argument("--state", type=Path, default=Path(".cache/extract"), help="for the cache and limits")
    parser.add_argument("--per-minute", type=int, default=500, help="the quota, in requests")
    parser.add_argument("--tokens", type=int, default=1_000_000, help="the budget, over all runs")
    parser.add_argument("--usd", type=float, help="a budget in dollars too")
    return parser.parse_args()


async def main() -> int:
    arguments = parse_arguments()
    paths = sorted(path for path in arguments.folder.rglob("*") if path.suffix.lower() in (".txt", ".md"))
    if not paths:
        raise ValueError(f"There are no .txt or .md files in {arguments.folder}.")

    limits = arguments.state / "limits.db"
    budget = Budget(open_model(arguments.model), tokens=arguments.tokens, usd=arguments.usd, store=limits)
    quota = Quota(requests=arguments.per_minute, store=limits)
    client = Cached(Retrying(RateLimiting(budget, quota=quota)), DiskCache(arguments.state / "replies"))
    reader = Agent("reader", client=client, max_tokens=2000)
    reader.system("Describe the message that you are given.")

    console = Console(stderr=True)
    waiting, failures = iter(paths), []

    async def work() -> None:
        for path in waiting:
            line: dict[str, object] = {"file": str(path.relative_to(arguments.folder))}
            try:
                line |= (await extract(reader.fork(), path)).model_dump()
            except (BudgetError, AuthError, BillingError):
                raise  # No other document would fare better.
            except (AgencyError, OSError, ValueError) as error:
                line["error"] = str(error)
                failures.append(path)
            print(json.dumps(line), flush=True)
            progress.advance(bar)

    async with client:
        with Progress(
            console=console, redirect_stdout=console.is_terminal and Console().is_terminal
        ) as progress:
            bar = progress.add_task("Extracting", total=len(paths))
            # Each worker runs to its own end, so that a reply which is being paid for is never thrown away.
            errors = await asyncio.gather(*(work() for _ in range(WORKERS)), return_exceptions=True)
        console.print(f"Over all runs: {budget.spent.calls} calls, {budget.spent.tokens} tokens.")
    for error in errors:
        if error is not None:
            raise error
    return 1 if failures else 0


async def extract(reader: Agent, path: Path) -> Record:
    if path.stat().st_size > LARGEST_DOCUMENT:
        raise ValueError(f"It is larger than {LARGEST_DOCUMENT} bytes.")
    try:
        reader.listen(path.read_text(encoding="utf-8-sig").strip())
    except UnicodeError:
        raise ValueError("It is not UTF-8 text. Save it as UTF-8.") from None
    return await reader.respond(output=Record)


if __name__ == "__main__":
    run_script(main)
