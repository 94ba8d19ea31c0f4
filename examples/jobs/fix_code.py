"""A society fixes a function until its checks pass. It needs bubblewrap, to run them in real Python."""

from common import prepare, report

from agency.cli import TerminalView, run_script
from agency.systems import Society
from agency.tools import Files, Python

JOB = """check.py tests slug.py. Run it in a subprocess, and fix slug.py until it prints PASS. Do not change \
check.py."""


async def main() -> int:
    agent, workspace = prepare("slug", __doc__)
    async with Python(workspace=workspace, isolated=True) as python:
        society = Society(agent.fork(tools=[python, Files(workspace)]), max_steps=20, on_event=TerminalView())
        return report(await society.run(JOB), workspace / "slug.py")


if __name__ == "__main__":
    run_script(main)
