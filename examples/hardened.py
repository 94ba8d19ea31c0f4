"""Three agents share one client that is cached, retried and rate limited. Run it twice."""

import argparse
import asyncio

from agency import Agent, Cached, DiskCache, RateLimiting, Retrying
from agency.cli import open_model, run_script, show

TOPICS = ["a cache", "a rate limit", "a retry"]


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="provider:model")
    parser.add_argument("--cache", default=".cache/hardened", help="the cache's folder")
    arguments = parser.parse_args()

    provider = open_model(arguments.model)
    async with Cached(Retrying(RateLimiting(provider, per_second=2)), DiskCache(arguments.cache)) as client:
        teacher = Agent("teacher", client=client)
        teacher.system("You explain software terms in one sentence.")
        await asyncio.gather(*(explain(teacher.fork(), topic) for topic in TOPICS))


async def explain(teacher: Agent, topic: str) -> None:
    teacher.listen(f"In one sentence, what is {topic}?")
    answer = await teacher.respond()
    cached = teacher.last_reply is not None and teacher.last_reply.cached
    source = "from the cache" if cached else f"{teacher.usage.output_tokens} new tokens"
    show(f"{topic} ({source}): {answer}\n")


if __name__ == "__main__":
    run_script(main)
