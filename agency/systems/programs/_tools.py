"""The tools that every program can use. Each returns the fields that HybridAGI's tool of that name does."""

import json
import re
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any

from typing_extensions import TypedDict

from agency import Tool, ToolError
from agency._runtime.threads import in_thread
from agency._util.checks import import_extra
from agency._util.text import shorten
from agency.systems._room import notes_of_cuts
from agency.systems.programs._cypher import ProgramError
from agency.systems.programs._memory import Memory
from agency.systems.programs._state import State
from agency.systems.programs._workspace import Workspace, locate
from agency.systems.programs.program import Program
from agency.tools import Python
from agency.tools.tool import FunctionTool

Fields = dict[str, Any]

# Up to the last end of a paragraph, or else of a line, a sentence or a word.
_LAST_BREAK = re.compile(r".*[.!?。\n]\r?\n|.*\n|.*(?:[.!?] |。)|.* ", re.DOTALL)

# Each method of `Toolbox`, and the names that programs have for it.
_NAMES = {
    "predict": "Predict ChainOfThought",
    "speak": "Speak",
    "ask_user": "AskUser",
    "update_objective": "UpdateObjective",
    "search_documents": "DocumentSearch ContentSearch",
    "search_programs": "ProgramSearch GraphProgramSearch",
    "search_actions": "PastActionSearch",
    "search_web": "DuckDuckGoSearch InternetSearch",
    "read_file": "ReadFile",
    "write_file": "WriteFile",
    "append_file": "AppendFile",
    "write_files": "WriteFiles",
    "append_files": "AppendFiles",
    "shell": "InternalShell Shell VirtualShell",
    "upload": "Upload",
    "run_code": "CodeInterpreter",
    "call_program": "CallProgram CallGraphProgram",
    "read_program": "ReadProgram ReadGraphProgram",
    "write_program": "WriteProgram AddGraphProgram",
    "clear_trace": "ClearTrace",
    "revert_trace": "RevertTrace",
}
# These tools take one text, so the model writes it freely and not as JSON.
FREE_TEXT = {
    "predict": "your answer",
    "speak": "the message for the user",
    "ask_user": "the question for the user",
    "update_objective": "the new objective",
}


def simplified(name: str) -> str:
    """Return what stays the same between AskUser, ask_user and "ask user"."""
    return re.sub(r"[\s_`'\"-]", "", name).casefold().removesuffix(".cypher")


BUILT_IN = {simplified(name): method for method, names in _NAMES.items() for name in names.split()}


class _File(TypedDict):
    filename: str
    content: str


class _BuiltIn(FunctionTool):
    async def invoke(self, arguments: str) -> Any:
        """Unlike a user's tool, let a failure of the library, such as a missing extra, end the run."""
        return await self.run(**self._validate(arguments))


@dataclass(frozen=True, kw_only=True)
class Toolbox:
    """The built-in tools of one run. The model reads the methods' docstrings."""

    state: State
    memory: Memory
    workspace: Workspace
    page_chars: int
    entries: Collection[str]
    protected: Collection[str]
    check: Callable[[Program, dict[str, Program]], None]
    ask: Callable[[str], Awaitable[str]]
    code_tool: Callable[[], Python]

    def tool(self, method: str) -> Tool:
        description = self.code_tool().description if method == "run_code" else None
        return _BuiltIn(getattr(self, method), name=_NAMES[method].split()[0], description=description)

    async def predict(self, text: str) -> Fields:
        await self._emit("thought", text)
        return {"answer": text}

    async def speak(self, text: str) -> Fields:
        self.state.say("AI", text)
        self.state.run.answer = text
        await self._emit("say", text)
        return {"message": text}

    async def ask_user(self, text: str) -> Fields:
        self.state.say("AI", text)
        await self._emit("question", text)
        answer = await self.ask(text)
        self.state.say("User", answer)
        await self._emit("reply", answer)
        return {"question": text, "answer": answer}

    async def update_objective(self, text: str) -> Fields:
        self.state.objective = text.strip() or self.state.objective
        await self._emit("objective", self.state.objective)
        return {"new_objective": self.state.objective, "observation": "The objective is updated."}

    async def search_documents(self, query: str) -> Fields:
        """Find the passages of the workspace's files that are nearest in meaning to a query."""
        documents = await in_thread(self.workspace.documents)
        fields: Fields = {"query": query, "passages": await self.memory.find_passages(query, documents)}
        names = await in_thread(lambda: self.workspace.files("."))
        if unread := [name for name in names if name not in documents]:
            fields["files_that_could_not_be_searched"] = shorten(", ".join(unread), self.page_chars)
        return fields

    async def search_programs(self, query: str) -> Fields:
        """Find programs that can be called, by what they do."""
        usable = {name: p for name, p in self.state.programs.items() if not self._why_not_callable(p)}
        found = await self.memory.find_programs(query, usable.values())
        routines = [{"name": r.id, "description": usable[r.id].description} for r in found if r.id in usable]
        return {"query": query, "routines": routines}

    async def search_actions(self, query: str) -> Fields:
        """Find what earlier actions did, in this run and in others."""
        return {"query": query, "past_actions": await self.memory.find_actions(query)}

    async def search_web(self, query: str) -> Fields:
        """Search the web."""
        ddgs = import_extra("ddgs", extra="search", feature="Web search")
        errors = import_extra("ddgs.exceptions", extra="search", feature="Web search")
        try:
            results = await in_thread(lambda: ddgs.DDGS().text(query, max_results=3))
        except errors.DDGSException as error:
            raise ToolError(f"The search failed: {error}") from None
        return {"query": query, "results": results}

    async def read_file(self, filename: str) -> Fields:
        """Read a file. If the text ends in [...], read the same file again for the next part."""
        path = locate(filename, self.state.directory)
        text = await in_thread(lambda: self.workspace.read(path))
        start = self.state.read_up_to.pop(path, 0)
        end = start + self.page_chars
        if end < len(text):
            # A sentence that two pages shared would be whole in neither.
            if last_break := _LAST_BREAK.match(text, start + self.page_chars // 2, end):
                end = last_break.end()
            self.state.read_up_to[path] = end
        if start == 0:
            self.state.pages_read[path] = []
        self.state.pages_read[path].append(text[start:end])
        return {"filename": filename, "content": text[start:end] + "\n[...]" * (end < len(text))}

    async def write_file(self, filename: str, content: str) -> Fields:
        """Make a file, or replace all of its text."""
        path = locate(filename, self.state.directory)
        self._refuse_cut_text(content)
        if self._was_seen_in_part(path) and await in_thread(lambda: self.workspace.has(path)):
            raise ToolError(
                f"{filename} was not replaced, since you were shown only part of it and the rest would be "
                "lost. Write to another file, or change this one with code."
            )
        observation = await in_thread(lambda: self.workspace.write(path, content))
        self.state.read_up_to.pop(path, None)
        self.state.pages_read.pop(path, None)
        return {"filename": filename, "content": content, "observation": observation}

    async def append_file(self, filename: str, content: str) -> Fields:
        """Add text to the end of a file."""
        path = locate(filename, self.state.directory)
        self._refuse_cut_text(content)
        observation = await in_thread(lambda: self.workspace.append(path, content))
        return {"filename": filename, "content": content, "observation": observation}

    async def write_files(self, files: list[_File]) -> Fields:
        """Make or replace several files."""
        return {"files": [await self.write_file(**file) for file in files]}

    async def append_files(self, files: list[_File]) -> Fields:
        """Add text to the ends of several files."""
        return {"files": [await self.append_file(**file) for file in files]}

    async def shell(self, unix_shell_command: str) -> Fields:
        """Run one of cd, ls, mkdir, mv, pwd, rm and tree in the workspace, with no pipes or redirection."""
        state = self.state
        output, state.directory = await in_thread(
            lambda: self.workspace.shell(unix_shell_command, state.directory)
        )
        return {"unix_shell_command": unix_shell_command, "observation": output}

    async def upload(self, path: str) -> Fields:
        """Hand a file or a folder to the user, as a zip archive."""
        archive = await in_thread(lambda: self.workspace.upload(locate(path, self.state.directory)))
        await self._emit("upload", archive)
        return {"path": path, "observation": f"The user has it as {archive}."}

    async def run_code(self, code: str) -> Fields:
        """Run Python in the workspace, with no network, and see what it prints."""
        async with self.code_tool() as tool:
            return {"code": code, "observation": await tool.execute(code)}

    async def call_program(self, selected_program: str) -> Fields:
        """Run a program, given its name."""
        program = self._program(selected_program)
        if reason := self._why_not_callable(program):
            raise ToolError(reason)
        self.state.to_call = program
        return {"selected_program": program.name, "observation": "The program runs next."}

    async def read_program(self, filename: str) -> Fields:
        """Read a program's Cypher text, given its name."""
        program = self._program(filename)
        return {"filename": f"{program.name}.cypher", "content": program.source}

    async def write_program(self, filename: str, content: str) -> Fields:
        """Store a program. Its content is Cypher, in this form:

        // @desc: what it does
        CREATE (start:Control {name:"Start"}), (end:Control {name:"End"}),
        (a:Action {name:"purpose", tool:"Speak", prompt:"instruction"}),
        (d:Decision {name:"purpose", question:"question"}),
        (start)-[:NEXT]->(a), (a)-[:NEXT]->(d), (d)-[:YES]->(end), (d)-[:NO]->(a)
        """
        key, programs = simplified(filename), self.state.programs
        if key in map(simplified, self.protected):
            raise ToolError(f"{filename} is protected: it is the main program, or one that it depends on.")
        name = next((n for n in programs if simplified(n) == key), filename.strip().removesuffix(".cypher"))
        if not re.fullmatch(r"[^./\\\x00-\x1f\"'`]{1,80}", name):
            raise ToolError("A program's name has up to 80 characters, and no dot, slash or quote.")
        fenced = re.fullmatch(r"\s*```\w*\n(.*)```\s*", content, re.DOTALL)
        try:
            program = Program.parse(fenced[1] if fenced else content, name)
            self.check(program, programs | {program.name: program})
        except ProgramError as error:
            raise ToolError(str(error)) from None
        await self.memory.write(program)
        programs[program.name] = program
        return {"filename": f"{name}.cypher", "content": program.source, "observation": "It is stored."}

    async def clear_trace(self) -> None:
        """Forget the steps so far."""
        self.state.recent.clear()

    async def revert_trace(self, steps: int) -> None:
        """Forget this number of the latest steps."""
        del self.state.recent[max(len(self.state.recent) - max(steps, 0), 0) :]

    def _refuse_cut_text(self, content: str) -> None:
        """Refuse text with a prompt's `characters cut` note in it, unless a file really held that note."""
        notes = notes_of_cuts(content) & notes_of_cuts(self.state.action_prompt)
        pages = [page for pages in self.state.pages_read.values() for page in pages]
        if any(all(note not in page for page in pages) for note in notes):
            raise ToolError("Nothing was written, since part of this text was cut before you saw it.")

    def _was_seen_in_part(self, path: str) -> bool:
        """Say whether a file's reading stopped before its end, or an action's prompt cut its pages."""
        prompt = self.state.action_prompt
        if path in self.state.read_up_to:
            return True
        return bool(notes_of_cuts(prompt)) and any(
            page not in prompt and json.dumps(page, ensure_ascii=False)[1:-1] not in prompt
            for page in self.state.pages_read.get(path, ())
        )

    def _program(self, name: str) -> Program:
        programs = self.state.programs
        alike = [program for known, program in programs.items() if simplified(known) == simplified(name)]
        if not alike:
            raise ToolError(f"There is no program {name!r}.")
        return programs.get(name, alike[0])

    def _why_not_callable(self, program: Program) -> str | None:
        if program.name in self.entries:
            return f"{program.name} is where a run starts, so it cannot be called."
        try:
            self.check(program, self.state.programs)
        except ProgramError as error:
            return str(error)
        return None

    async def _emit(self, kind: str, text: str) -> None:
        await self.state.run.emit(kind, self.state.run.name, text)
