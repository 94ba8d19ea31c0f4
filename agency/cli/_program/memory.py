"""`agency program memory`: the programs that runs wrote, their past actions, and the documents."""

import argparse
import os
from collections.abc import Sequence
from textwrap import indent

from agency._runtime.threads import in_thread
from agency._util.text import shorten
from agency.cli._options import (
    add_base_url_argument,
    add_store_arguments,
    check_counts,
    default_database,
    make_embedder,
)
from agency.cli._places import programs_database
from agency.cli._script import show
from agency.cli._tools import DEFAULT_WORKSPACE
from agency.systems.programs._memory import Memory, latest_actions
from agency.systems.programs._workspace import Workspace

_LONGEST_ACTION = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("query", nargs="*", help="show what a program's searches would find for this")
    parser.add_argument("--show", metavar="NAME", help="print a program that a run wrote")
    parser.add_argument("--last", type=int, default=10, metavar="N", help="the actions to list (default: 10)")
    parser.add_argument(
        "--workspace", metavar="FOLDER", help=f"the runs' folder (default: {DEFAULT_WORKSPACE})"
    )
    add_store_arguments(parser, "programs")
    add_base_url_argument(parser)


async def run(arguments: argparse.Namespace) -> int:
    check_counts(arguments, "last")
    path = arguments.db or default_database("programs")
    workspace = arguments.workspace or DEFAULT_WORKSPACE
    if not arguments.db:
        its_own = await programs_database(workspace, is_a_run=False)
        path = its_own if arguments.workspace or os.path.isfile(its_own) else path
    if not os.path.isfile(os.path.expanduser(path)):
        raise ValueError(f"There is no database {path}. Run a program first, or name one with --db.")
    written = await Memory(path, None, {}).written()
    if arguments.show:
        if arguments.show not in written:
            raise ValueError(f"No run has written a program {arguments.show!r}.")
        show(written[arguments.show].source.rstrip() + "\n")
        return 0
    documents = {}
    if os.path.isdir(os.path.expanduser(workspace)):
        documents = await in_thread(Workspace(workspace).documents)
    if query := " ".join(arguments.query):
        # A search updates its store's index to the given texts, so these searches use a temporary store.
        index = Memory(None, make_embedder(arguments), {})
        names = [record.id for record in await index.find_programs(query, written.values())]
        actions = await Memory(path, index.embedder, {}).find_actions(query)
        passages = [f"{p['filename']}: {p['text']}" for p in await index.find_passages(query, documents)]
    else:
        names, actions = list(written), (await latest_actions(path, arguments.last))[::-1]
        passages = [f"{name} ({len(text):,} characters)" for name, text in documents.items()]
    _list("Written programs", [f"{name}: {written[name].description}" for name in names])
    _list("Past actions", [shorten(action, _LONGEST_ACTION) for action in actions])
    _list("Documents", passages)
    return 0


def _list(title: str, entries: Sequence[str]) -> None:
    show(f"{title}:{'' if entries else ' none'}\n")
    for entry in entries:
        show(f"- {indent(entry, '  ').strip()}\n")
