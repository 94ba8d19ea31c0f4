"""Chat with an agent or any system in a web page, and watch it work."""

import argparse
import os
import socket

from agency._util.checks import import_extra
from agency.cli._options import add_agent_arguments, add_embedder_argument
from agency.cli._own_agent import add_own_agent_argument
from agency.cli._script import note
from agency.cli._tools import add_tool_arguments, add_web_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=7860, metavar="N", help="(default: 7860)")
    parser.add_argument("--programs", metavar="PATH", help="graph programs (default: a small built-in one)")
    add_own_agent_argument(parser)
    add_tool_arguments(parser, "", workspace="one for each conversation, and workspace for programs")
    add_web_argument(parser)
    add_embedder_argument(parser)
    add_agent_arguments(parser)


async def run(arguments: argparse.Namespace) -> int:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import_extra("fastapi", extra="web", feature="The web page")
    uvicorn = import_extra("uvicorn", extra="web", feature="The web page")

    from agency.cli._web.app import make_app
    from agency.cli._web.chats import open_chats
    from agency.cli._web.guard import Guard, stored_token
    from agency.cli._web.store import locked_folder

    if not 0 <= arguments.port <= 65535:
        raise ValueError(f"--port must be from 0 to 65535, not {arguments.port}.")
    with socket.create_server((arguments.host, arguments.port)) as listener, locked_folder() as folder:
        async with open_chats(arguments, folder) as chats:
            port = listener.getsockname()[1]
            token = stored_token(folder / "token")
            app = make_app(chats, Guard(arguments.host, port, token))
            note(f"The page is at http://{arguments.host}:{port}/?token={token} (Ctrl-C stops it)")
            config = uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1)
            await uvicorn.Server(config).serve([listener])
    return 0
