"""The task loop writes an FAQ from customers' questions and a shop's terms. It needs tool calling."""

from common import prepare, report

from agency.cli import TerminalView, run_script
from agency.systems import TaskLoop
from agency.tools import Files

JOB = """Write an FAQ in Markdown. Merge the questions in questions.txt that ask the same thing, and answer \
each from terms.txt alone."""


async def main() -> int:
    agent, workspace = prepare("faq", __doc__)
    files = Files(workspace)
    outcome = await TaskLoop(agent.fork(tools=[files]), max_steps=5, on_event=TerminalView()).run(JOB)
    if outcome.answer:
        files.write("faq.md", outcome.answer)
    return report(outcome, workspace / "faq.md")


if __name__ == "__main__":
    run_script(main)
