"""Small jobs whose results can be checked. The data is made up."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Job:
    """One request to one system.

    Attributes:
        wanted: Regular expressions that must all match the result, whatever its case.
        files: What the workspace holds at the start.
        output: The file that holds the result. Without one, the result is the answer.
        program: The Cypher text, for a graph program.
    """

    system: str
    name: str
    request: str
    wanted: list[str]
    files: Mapping[str, str] = field(default_factory=dict)
    output: str | None = None
    program: str = ""

    def is_done(self, answer: str, workspace: Path) -> bool:
        result = answer
        if self.output is not None:
            file = workspace / self.output
            result = file.read_text(encoding="utf-8", errors="replace") if file.is_file() else ""
        result = re.sub(r"(?<=\d),(?=\d{3})", "", result)  # 1,234 is 1234.
        return all(re.search(pattern, result, re.IGNORECASE) for pattern in self.wanted)


AMOUNTS = [(number * 37) % 91 + 5 for number in range(1, 41)]
ORDERS = {"orders.csv": "order,amount\n" + "".join(f"{n},{amount}\n" for n, amount in enumerate(AMOUNTS, 1))}
TOTAL = rf"\b{sum(AMOUNTS)}\b"
OFFICE = {"office.txt": "The office opens at eight. The door code is 7351. Visitors sign in at the desk.\n"}
HANDBOOK = {
    "handbook.txt": (
        "Staff may work from home on two days of each week. Desks are booked in the calendar, and a booking "
        "lapses at ten if nobody has arrived. Lockers are on the second floor. Bicycles go in the basement, "
        "where there are also showers. The canteen serves lunch from noon until two. Coffee is free. "
        "Train tickets are paid for in second class, and a flight needs a manager's consent. A hotel may "
        "cost up to 135 euros a night. Receipts must be handed in within a month. Laptops are replaced every "
        "four years. A lost laptop must be reported on the same day. Passwords are never shared. Everyone "
        "has 28 days of holiday, of which five may be carried into the next year. Sick leave needs a "
        "doctor's note from the third day. The building closes at nine, and the last to leave sets the alarm."
    ),
    "history.txt": "The company began in a garage. It made lamps at first, and later chairs.",
}

_ENDS = 'CREATE (start:Control {name:"Start"}), (end:Control {name:"End"}),\n'
_SPEAK = '(answer:Action {name:"Answer", tool:"Speak", prompt:"Answer the objective in one sentence."})'
_READ = (
    '(read:Action {name:"Read the file", tool:"ReadFile", prompt:"Read the file that the objective names."})'
)

READ_AND_CHECK = f"""{_ENDS}{_READ}, {_SPEAK},
(a:Decision {{name:"Check the read", question:"Was the file read?"}}),
(b:Decision {{name:"Check the language", question:"Is the file in English?"}}),
(c:Decision {{name:"Check the length", question:"Is the file short?"}}),
(d:Decision {{name:"Check the tone", question:"Is the file polite?"}}),
(e:Decision {{name:"Check the content", question:"Does the file answer the objective?"}}),
(start)-[:NEXT]->(read), (read)-[:NEXT]->(a), (a)-[:YES]->(b), (a)-[:NO]->(b), (b)-[:YES]->(c),
(b)-[:NO]->(c), (c)-[:YES]->(d), (c)-[:NO]->(d), (d)-[:YES]->(e), (d)-[:NO]->(e), (e)-[:YES]->(answer),
(e)-[:NO]->(answer), (answer)-[:NEXT]->(end)"""

SEARCH = f"""{_ENDS}{_SPEAK},
(search:Action {{name:"Search the documents", tool:"DocumentSearch", prompt:"Search for the objective."}}),
(start)-[:NEXT]->(search), (search)-[:NEXT]->(answer), (answer)-[:NEXT]->(end)"""

ROUTE = f"""{_ENDS}
(sort:Decision {{name:"Route the message", question:"Which team should handle the objective?"}}),
(billing:Action {{name:"Say so", tool:"Speak", prompt:"Sent to billing.", disable_inference:"true"}}),
(repairs:Action {{name:"Say so", tool:"Speak", prompt:"Sent to repairs.", disable_inference:"true"}}),
(start)-[:NEXT]->(sort), (sort)-[:BILLING]->(billing), (sort)-[:REPAIRS]->(repairs),
(billing)-[:NEXT]->(end), (repairs)-[:NEXT]->(end)"""

COPY = f"""{_ENDS}{_READ},
(write:Action {{name:"Write the result", tool:"WriteFile",
  prompt:"Write the file that the objective asks for."}}),
(start)-[:NEXT]->(read), (read)-[:NEXT]->(write), (write)-[:NEXT]->(end)"""

SUM_ORDERS = "What is the sum of the amount column in orders.csv?"
DOOR_CODE = "What is the door code? It is in office.txt."

JOBS = [
    Job("agent", "multiply", "What is 4817 times 263?", [r"\b1266871\b"]),
    Job("agent", "sum a column", SUM_ORDERS, [TOTAL], ORDERS),
    Job("react", "multiply", "What is 4817 times 263?", [r"\b1266871\b"]),
    Job("react", "power", "What is 7 to the power of 11?", [r"\b1977326743\b"]),
    Job("react", "read a fact", DOOR_CODE, [r"\b7351\b"], OFFICE),
    Job("react", "sum a column", SUM_ORDERS, [TOTAL], ORDERS),
    Job("react", "write a file", "Write the word ready into status.txt.", ["ready"], output="status.txt"),
    Job("tasks", "two facts", "Name the capital of Japan and the capital of Kenya.", ["Tokyo", "Nairobi"]),
    Job("tasks", "two parts", "Translate 'thank you' into French and into Spanish.", ["merci", "gracias"]),
    Job(
        "tasks",
        "costs",
        "A stall pays 40 euros of rent and 25 euros for fruit, and takes 100 euros. What is its profit?",
        [r"\b35\b"],
    ),
    Job("program", "read a fact", DOOR_CODE, [r"\b7351\b"], OFFICE, program=READ_AND_CHECK),
    Job("program", "search", "How much may a hotel cost?", [r"\b135\b"], HANDBOOK, program=SEARCH),
    Job("program", "route", "My dishwasher leaks and will not start.", ["repairs"], program=ROUTE),
    Job(
        "program",
        "write a file",
        "Read office.txt, and write its door code into code.txt.",
        [r"\b7351\b"],
        OFFICE,
        output="code.txt",
        program=COPY,
    ),
    Job("society", "answer", "What is the capital of Norway?", ["Oslo"]),
    Job("society", "multiply", "What is 912 times 347?", [r"\b316464\b"]),
    Job("society", "write a file", "Write the word hello into note.txt.", ["hello"], output="note.txt"),
    Job("micro", "multiply", "What is 736 times 594?", [r"\b437184\b"]),
    Job("micro", "count", "How often does the letter s occur in 'possessions'?", [r"\b(5|five)\b"]),
    Job("micro", "answer", "Say good morning in German.", ["guten morgen"]),
]
