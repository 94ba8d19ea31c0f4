"""The script that the `Python` tool runs in its child process.

    interpreter_script.py SETUP CALLS_FD

SETUP is the JSON of `[function names, resource limits by name, folders to import from]`. Each line of input
is the JSON of `[code, marker]`. After the code's output come any traceback, a NUL, the marker, the number of
characters in the traceback, and a NUL.

To call a function, it writes a line with `[name, positional, keywords]` to CALLS_FD. The next line of input
is then `[succeeded, result or message]`.
"""

import __future__

import ast
import importlib
import json
import os
import resource
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from agency.tools.code.fresh_imports import FreshImports

FOLDER = os.path.dirname(__file__)


class Host:
    """Calls the functions of the program that owns the tool, one at a time."""

    def __init__(self, calls: TextIO, answers: TextIO) -> None:
        self._calls = calls
        self._answers = answers
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._is_listening = False

    def set_listening(self, is_listening: bool) -> None:
        with self._lock:  # Waits for a call that another thread has begun.
            self._is_listening = is_listening

    def function(self, name: str) -> Callable[..., Any]:
        def call(*positional: Any, **keywords: Any) -> Any:
            if os.getpid() != self._pid:
                raise RuntimeError(f"{name}() cannot be called from another process. Use threads.")
            line = json.dumps([name, positional, keywords], default=as_json_value)
            with self._lock:
                if not self._is_listening:
                    raise RuntimeError(f"{name}() cannot be called after the code has ended.")
                print(line, file=self._calls, flush=True)
                succeeded, value = json.loads(self._answers.readline())
            if not succeeded:
                raise RuntimeError(value)
            return value

        call.__name__ = call.__qualname__ = name
        return call


def as_json_value(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return list(value)
    if isinstance(value, bytes):
        return value.decode()
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers.
        return value.tolist()
    return str(value)  # Validation reads a date, a path or a decimal from its text.


def set_limit(name: str, limit: int) -> None:
    kind = getattr(resource, name)
    hard = resource.getrlimit(kind)[1]
    if hard != resource.RLIM_INFINITY:
        limit = min(limit, hard)
    resource.setrlimit(kind, (limit, limit))


def fork_workers() -> None:
    """Only a forked worker has the functions that the code defines. From 3.14, that is not the default."""
    if sys.platform == "linux" and sys.version_info >= (3, 14):
        import multiprocessing

        multiprocessing.set_start_method("fork")


def run(code: str, names: dict[str, Any], imports: "FreshImports") -> str:
    """Return the traceback if the code fails. It runs by statements, as one may edit what the next uses."""
    try:
        statements = ast.parse(code, "<code>").body
        flags = compile(code, "<code>", "exec").co_flags & __future__.annotations.compiler_flag
        for statement in statements:
            imports.before_statement(names_read_by(statement))
            try:
                if statement is statements[-1] and isinstance(statement, ast.Expr):
                    value = eval(compile(ast.Expression(statement.value), "<code>", "eval", flags), names)
                    if value is not None:
                        print(repr(value))
                else:
                    exec(compile(ast.Module([statement], []), "<code>", "exec", flags), names)
            finally:
                imports.after_statement()
    except BaseException as error:
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [frame for frame in report.stack if not is_machinery(frame.filename)]
        if isinstance(error, SyntaxError):
            report.stack.clear()
        return "".join(report.format()).encode(errors="backslashreplace").decode()
    return ""


def names_read_by(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            yield node.id


def is_machinery(filename: str) -> bool:
    return os.path.dirname(filename) == FOLDER or filename.startswith(
        ("<frozen importlib", importlib.__file__)
    )


def main() -> None:
    functions, limits, folders = json.loads(sys.argv[1])
    calls = int(sys.argv[2])
    del sys.argv[1:]  # The code may use argparse or unittest.main().
    os.set_inheritable(calls, False)
    # Set here, inside any user namespace. Outside it, RLIMIT_NPROC counts all the processes of the user.
    for name, limit in limits.items():
        set_limit(name, limit)

    # The code gets an empty standard input, and cannot disturb the markers by closing its output.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    host = Host(os.fdopen(calls, "w"), requests)
    sys.modules["__main__"] = ModuleType("__main__")  # Where unittest and pickle look for what code defines.
    names = vars(sys.modules["__main__"])
    names.update({name: host.function(name) for name in functions})
    fork_workers()

    sys.path.insert(0, FOLDER)
    imports = importlib.import_module("fresh_imports").FreshImports(os.getcwd(), names)
    sys.path[:1] = folders
    for line in requests:
        code, marker = json.loads(line)
        host.set_listening(True)
        error = run(code, names, imports)
        host.set_listening(False)
        replies.write(f"{error}\0{marker}{len(error)}\0".encode())
        replies.flush()


if __name__ == "__main__":
    main()
