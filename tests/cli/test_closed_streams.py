import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def agency(server, tmp_path):
    def run(redirection, *arguments):
        command = [
            sys.executable,
            "-m",
            "agency",
            *arguments,
            "--model",
            "openai:m",
            "--base-url",
            server.url,
        ]
        result = subprocess.run(
            ["sh", "-c", f'exec "$@" {redirection}', "sh", *command],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=False,
        )
        return result.returncode, result.stdout, result.stderr

    return run


@pytest.mark.parametrize(("closed", "printed"), [("<&-", "Hello\n"), (">&-", ""), ("<&- >&- 2>&-", "")])
def test_a_prompt_is_answered_with_closed_streams(server, agency, closed, printed):
    server.add("Hello")
    assert agency(f"</dev/null {closed}", "chat", "hi") == (0, printed, "")
    assert server.requests[0].body["messages"] == [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize("command", ["chat", "react", "tasks", "society", "micro"])
def test_closed_input_is_empty_input(agency, command):
    status, printed, error = agency("<&-", command)
    assert (status, printed) == (1, "")
    assert error.startswith("error: There is no")


def test_errors_do_not_move_to_standard_output(agency):
    assert agency("</dev/null 2>&-", "chat") == (1, "", "")
