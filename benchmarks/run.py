"""Measures agency beside its peers, and prints the tables of docs/performance.md."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import venv
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

import report
from contenders import CONTENDERS
from tool_turn import TOOL_CONTENDERS

HERE = Path(__file__).parent
STACKS = ("agency, wrapped", "agency, production", "agency, logged")
PEERS = {
    "pydantic-ai": "pydantic-ai-slim[openai]",
    "openai-agents": "openai-agents",
    "LangChain": "langchain-openai",
    "LiteLLM": "litellm",
}
QUIET = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "LITELLM_LOG": "ERROR",
}


def python_for(name):
    """Each framework gets an environment of its own, since their requirements conflict."""
    if name not in PEERS:
        return sys.executable
    folder = HERE.parent / ".cache/bench" / name.lower()
    if not (folder / ".ready").exists():
        print(f"Installing {name}", file=sys.stderr)
        venv.create(folder, with_pip=True)
        subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", PEERS[name]], check=True)
        (folder / ".ready").touch()
    return folder / "bin/python"


@contextmanager
def started(*command):
    with tempfile.TemporaryDirectory() as folder:
        env = {"PATH": os.environ["PATH"], "TMPDIR": folder} | QUIET  # No keys or proxies.
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
        ) as process:
            try:
                yield process
            finally:
                process.kill()


def ask(worker, workload):
    print(workload, file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def interleave(workers, workload, rounds):
    """Let each worker run once in every round, in a rotating order, so that drift hits all alike."""
    print(f"Measuring: {workload}", file=sys.stderr)
    names, results = list(workers), {name: [] for name in workers}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            results[name].append(ask(workers[name], workload))
    return results


def import_seconds():
    code = "import time; start = time.perf_counter(); import agency; print(time.perf_counter() - start)"
    # The environment is empty, so that bytecode is cached as it is for a user.
    return [float(subprocess.check_output([sys.executable, "-P", "-c", code], env={})) for _ in range(15)]


def measure_calls(workers, rounds):
    """Measure the CPU time of one call, in each workload."""
    unwrapped = {name: worker for name, worker in workers.items() if name not in STACKS}
    results = {}
    for workload, contenders in {"short": workers, "history": unwrapped, "stream": unwrapped}.items():
        interleave(contenders, workload, 1)  # A warm-up.
        results[workload] = interleave(contenders, workload, rounds)
    return results


def measure_targets(rounds, fleet_rounds):
    """Measure only what has a target: agency and bare aiohttp on each format, and two stacks."""
    pairs = [library + suffix for suffix in report.FORMATS.values() for library in ("aiohttp", "agency")]
    with started(sys.executable, HERE / "server.py") as server, ExitStack() as stack:
        port = server.stdout.readline().strip()
        workers = {
            name: stack.enter_context(started(sys.executable, HERE / "worker.py", name, port))
            for name in ("agency, production", "agency, logged", *pairs)
        }
        results = measure_calls(workers, rounds)
        results["fleet"] = interleave({name: workers[name] for name in pairs}, "fleet", fleet_rounds)
    return results


def measure(rounds, fleet_rounds):
    pythons = {name: python_for(name) for name in CONTENDERS}
    results = {"import": import_seconds()}
    with started(sys.executable, HERE / "server.py") as server:
        port = server.stdout.readline().strip()

        def worker(name):
            return started(pythons[name], HERE / "worker.py", name, port)

        with ExitStack() as stack:
            workers = {name: stack.enter_context(worker(name)) for name in CONTENDERS}
            results |= measure_calls(workers, rounds)
            loops = {name: workers[name] for name in TOOL_CONTENDERS}
            interleave(loops, "tools", 1)
            results["tools"] = interleave(loops, "tools", rounds)
            fleets = {name: workers[name] for name in workers if name not in STACKS}
            results["fleet"] = interleave(fleets, "fleet", fleet_rounds)

        print("Measuring: 10,000 agents, and 100,000 turns", file=sys.stderr)
        results["scale"] = []
        for _ in range(fleet_rounds):
            sizes = []
            for workload in ("fleet", "big fleet"):
                with worker("agency") as alone:
                    ask(alone, "short")
                    sizes.append(ask(alone, workload))
            results["scale"].append(sizes)
        with worker("agency, wrapped") as alone:
            results["endurance"] = ask(alone, "endurance")
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="rounds of each CPU workload")
    parser.add_argument("--fleet-rounds", type=int, default=3, help="rounds of many agents")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--write", action="store_true", help="put the tables and the chart in docs/")
    mode.add_argument("--targets", action="store_true", help="measure only the figures that have a target")
    arguments = parser.parse_args()
    if arguments.targets:
        results = measure_targets(arguments.rounds, arguments.fleet_rounds)
        print(report.targets(results), report.why_agents_failed(results["fleet"]), sep="\n\n")
        return
    if arguments.write and not find_spec("matplotlib"):
        parser.error("--write needs matplotlib for the chart. Install the bench extra.")
    results = measure(arguments.rounds, arguments.fleet_rounds)
    print(report.tables(results), "For the README:", report.headlines(results), sep="\n\n")
    if arguments.write:
        report.write(results, HERE.parent / "docs")


if __name__ == "__main__":
    main()
