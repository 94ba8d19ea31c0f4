"""A graph program searches a handbook, and writes its answer to a file."""

from common import prepare, report

from agency.cli import TerminalView, run_script
from agency.systems import Interpreter, Program

JOB = "How much may a hotel in a capital city cost?"
PROGRAM = """
CREATE
(start:Control {name:"Start"}), (end:Control {name:"End"}),
(search:Action {name:"Search the handbook", tool:"DocumentSearch", prompt:"Search for the objective."}),
(found:Decision {name:"Check the passages", question:"Do the passages answer the objective?"}),
(answer:Action {name:"Answer", tool:"Speak", prompt:"Answer in one sentence, and name the file."}),
(missing:Action {name:"Give up", tool:"Speak", prompt:"The handbook does not say.",
    disable_inference:"true"}),
(save:Action {name:"Save the answer", tool:"WriteFile", prompt:"Write what you just said to answer.md."}),
(start)-[:NEXT]->(search)-[:NEXT]->(found),
(found)-[:YES]->(answer)-[:NEXT]->(save), (found)-[:NO]->(missing)-[:NEXT]->(save), (save)-[:NEXT]->(end)
"""


async def main() -> int:
    agent, workspace = prepare("handbook", __doc__)
    interpreter = Interpreter(agent, Program.parse(PROGRAM), workspace=workspace, on_event=TerminalView())
    return report(await interpreter.run(JOB), workspace / "answer.md")


if __name__ == "__main__":
    run_script(main)
