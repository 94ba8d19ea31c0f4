"""Give each system small jobs with checkable results, and print its successes, calls and tokens."""

import argparse
import logging
import tempfile
from dataclasses import asdict
from pathlib import Path

from jobs import JOBS, Job

from agency import Agent, Cached, Client, DiskCache, Event, Retrying, Usage
from agency.cli import run_script
from agency.evals import Report, evaluate
from agency.evals._files import check_path
from agency.providers import Local, connect
from agency.systems import Interpreter, Microagents, Outcome, Program, ReAct, Society, TaskLoop
from agency.tools import Files, Python

# Small limits, so that a small model on a CPU gets through the jobs.
MAX_STEPS = {"agent": 5, "react": 5, "tasks": 2, "program": 12, "society": 6, "micro": 8}
MAX_TOKENS = 250
CONTEXT_CHARS = 3000


async def attempt(job: Job, agent: Agent, workspace: Path, *, is_local: bool) -> Outcome:
    code, files, steps = Python(workspace=workspace), Files(workspace), MAX_STEPS[job.system]
    limits = {"max_steps": steps, "context_chars": CONTEXT_CHARS}
    if job.system == "agent":
        agent = agent.fork(tools=[code, files], max_steps=steps)
        agent.listen(job.request)
        return Outcome(answer=await agent.respond(), stop="done", usage=agent.usage, events=())
    if job.system == "react":
        return await ReAct(agent, [code, files], structured=is_local, max_steps=steps).run(job.request)
    if job.system == "tasks":
        return await TaskLoop(agent, **limits).run(job.request)
    if job.system == "program":
        program = Program.parse(job.program)
        return await Interpreter(agent, program, workspace=workspace, **limits).run(job.request)
    system = Society if job.system == "society" else Microagents
    return await system(agent.fork(tools=[files]), code_tool=code, **limits).run(job.request)


async def run_job(job: Job, client: Client, *, is_local: bool) -> dict:
    events: list[Event] = []
    agent = Agent("assistant", client=client, temperature=0, max_tokens=MAX_TOKENS, on_event=events.append)
    with tempfile.TemporaryDirectory() as folder:
        workspace = Path(folder)
        for name, text in job.files.items():
            (workspace / name).write_text(text, encoding="utf-8")
        outcome = await attempt(job, agent, workspace, is_local=is_local)
        is_right = job.is_done(outcome.answer, workspace)
    steps = [f"{event.agent}, {event.kind}: {event.text}" for event in events if event.kind != "text"]
    return {"right": is_right, "stop": outcome.stop, "answer": outcome.answer, "events": steps}


def row(name: str, report: Report, baseline: Report | None) -> str:
    right, ended = (report.by_case("systems", score).values() for score in ("right", "done"))
    usage = sum((trial.usage for trial in report.trials), Usage())
    counts = [
        sum(ended),
        sum(trial.calls for trial in report.trials),
        usage.input_tokens,
        usage.output_tokens,
    ]
    share = report.score("systems", partial=True) if right else "unscored"
    cells = [name, f"{sum(right):g} of {len(right)}", str(share), *(f"{count:,.0f}" for count in counts)]
    if baseline is not None:
        change = report.compare("systems", "systems", baseline=baseline)
        figures = "{:+.2f} ({:+.2f} to {:+.2f})".format(*change.difference)
        cells.append(f"{figures} on {change.cases}: {change.verdict}" if change.cases else "unscored")
    return f"| {' | '.join(cells)} |"


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="provider:model")
    parser.add_argument("--only", nargs="+", choices=MAX_STEPS, default=MAX_STEPS, help="the systems to try")
    parser.add_argument("--quantize", help="the form of a local model's weights, such as Q6K")
    parser.add_argument("--cache", metavar="FOLDER", help="reuse the replies to requests that are unchanged")
    parser.add_argument("--out", type=Path, metavar="FILE", help="save the report, with each job's events")
    parser.add_argument(
        "--baseline", metavar="FILE", type=Report.load, help="compare with a saved .json report"
    )
    arguments = parser.parse_args()
    if arguments.out:
        check_path(arguments.out)
    logging.getLogger("agency").setLevel(logging.ERROR)

    provider = connect(arguments.model, **({"quantize": arguments.quantize} if arguments.quantize else {}))
    client: Client = Retrying(provider)
    if arguments.cache:
        namespace = f"{arguments.model} {arguments.quantize}"
        client = Cached(client, DiskCache(arguments.cache), namespace=namespace)
    report = await evaluate(
        {"systems": lambda case, _: run_job(Job(**case), client, is_local=isinstance(provider, Local))},
        [asdict(job) for job in JOBS if job.system in arguments.only],
        prompt="{{ system }}, {{ name }}",
        scores={"right": lambda _, ran: ran["right"], "done": lambda _, ran: ran["stop"] == "done"},
        concurrency=1,
        on_progress=lambda ended, total: print(f"{ended} of {total} jobs", end="\r", flush=True),
    )
    if arguments.out:
        report.save(arguments.out)
    baseline = arguments.baseline
    titles = ["System", "Right", "Share", "Ended as done", "Calls", "Tokens in", "Tokens out"]
    titles += ["Against the baseline"] if baseline else []
    print(f"\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for name in arguments.only:
        print(row(name, report.only(lambda case, name=name: case["system"] == name), baseline))
    print(row("all", report, baseline), end="\n\n")
    print(report.summary(baseline=baseline))


if __name__ == "__main__":
    run_script(main)
