"""`worker.py CONTENDER PORT`: runs each workload named on standard input, and prints its result as JSON."""

import asyncio
import gc
import json
import os
import resource
import socket
import sys
import time
from collections import Counter
from functools import cache
from importlib.metadata import version

from contenders import CONTENDERS
from tool_turn import TOOL_CONTENDERS

QUESTION = "What is the capital of France?"
HISTORY = [
    (("user", "assistant")[n % 2], f"Message {n}. " + "Some ordinary words. " * 10) for n in range(200)
]
ANSWERS = {stream: "".join(f"w{n} " for n in range(500 if stream else 10)) for stream in (False, True)}
BURST_SECONDS = 0.3
CAUSE_CHARS = 80
SOURCES_SHOWN = 4


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


async def cpu_per(work, expected):
    await work()  # Opens the connection again, if it has lapsed.
    calls, started = 0, time.process_time()
    while calls < 3 or time.process_time() - started < BURST_SECONDS:
        assert await work() == expected
        calls += 1
    return {"seconds": (time.process_time() - started) / calls}


async def cpu_per_call(contender, pairs, stream):
    prepare, turn = contender
    history = prepare(pairs)

    async def call():
        answer, _ = await turn(history, QUESTION, stream)
        return answer

    return await cpu_per(call, ANSWERS[stream])


def describe(error):
    """Return an error's type and the start of its message, with the types of the errors that led to it."""
    text = f"{type(error).__name__}: {' '.join(str(error).split())[:CAUSE_CHARS]}".removesuffix(": ")
    sources = []
    while len(sources) < SOURCES_SHOWN and (error := error.__cause__ or error.__context__):
        sources.append(type(error).__name__)
    return f"{text} (from {', '.join(dict.fromkeys(sources))})" if sources else text


async def fleet(contender, agents, turns=3, keep=None):
    """Run many agents at once. The result's `failures` counts the agents that failed, by cause."""
    prepare, turn = contender

    async def converse():
        history = prepare([])
        for _ in range(turns):
            answer, history = await turn(history[-keep:] if keep else history, QUESTION, False)
            if answer != ANSWERS[False]:
                return f"A wrong answer: {repr(answer)[:CAUSE_CHARS]}"
        return None

    started = time.perf_counter()
    endings = await asyncio.gather(*(converse() for _ in range(agents)), return_exceptions=True)
    seconds = time.perf_counter() - started
    causes = [describe(each) if isinstance(each, BaseException) else each for each in endings]
    return {"seconds": seconds, "failures": Counter(cause for cause in causes if cause is not None)}


async def endurance(contender):
    peaks, failures = [], Counter()
    for _ in range(10):
        failures += (await fleet(contender, 100, turns=100, keep=10))["failures"]
        peaks.append(peak_megabytes())
    return {"peaks": peaks, "failures": failures}


def refuse_other_hosts():
    lookup = socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            raise OSError(f"The benchmark reaches only loopback, not {host!r}.")
        return lookup(host, *arguments, **options)

    socket.getaddrinfo = loopback_only


async def main(name, port):
    results, sys.stdout = sys.stdout, sys.stderr  # Some libraries print.
    refuse_other_hosts()
    distribution, make = CONTENDERS[name]
    quick, slow = make(f"http://127.0.0.1:{port}/v1"), make(f"http://127.0.0.1:{port}/slow/v1")
    with_tools = cache(lambda: TOOL_CONTENDERS[name](f"http://127.0.0.1:{port}/tools/v1"))
    workloads = {
        "short": lambda: cpu_per_call(quick, [], False),
        "history": lambda: cpu_per_call(quick, HISTORY, False),
        "stream": lambda: cpu_per_call(quick, [], True),
        "tools": lambda: cpu_per(with_tools(), ANSWERS[False]),
        "fleet": lambda: fleet(slow, 1000),
        "big fleet": lambda: fleet(slow, 10_000),
        "endurance": lambda: endurance(quick),
    }
    while workload := (await asyncio.to_thread(sys.stdin.readline)).strip():
        gc.collect()
        result = await workloads[workload]() | {"peak": peak_megabytes(), "version": version(distribution)}
        print(json.dumps(result), file=results, flush=True)
    os._exit(0)  # Several of the libraries complain of open connections at exit.


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 10_000), most_files))
    asyncio.run(main(*sys.argv[1:]))
