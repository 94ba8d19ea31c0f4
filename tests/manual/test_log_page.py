import json

from agency import Usage

from support.commands import command
from support.helpers import said
from support.manual import blocks, commands


def test_the_page_on_the_log(manual):
    run = manual.run_page("docs/log.md", "It left today.")
    first, totals = run.out.splitlines()
    assert first == "ok gpt-6-luna It left today."
    assert totals.split()[1:4] == ["clerk", "gpt-6-luna", "1"]


def test_the_commands_list_show_and_delete(manual):
    chat, *readers = commands("docs/log.md")
    sent = manual.run_command(chat, "It left today.").bodies
    listed, failed, totals, turn, body, deleted = (manual.run_command(words).out for words in readers)
    assert (len(listed.splitlines()), failed, deleted) == (2, "", "Turns deleted: 0\n")
    assert "gpt-6-luna" in totals
    assert turn.endswith("  user: Where is order 1042?\n  reply: It left today.\n")
    assert [json.loads(body)] == sent


async def test_a_broken_prefix_is_shown_as_on_the_page(server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("agency.cli._chat.piped_text", lambda: "")
    chat = [*commands("docs/log.md")[0], "--base-url", server.url, "--history", "chat.json"]
    for time, tokens in (("9:15", 9000), ("9:16", 9100)):
        server.add(said("It left today.", usage=Usage(tokens, 12)))
        await command(*chat, "--system", f"{'You work at a shop. ' * 999}It is {time}.")
    await command("log", "turns.db", "last")
    [example] = blocks("docs/log.md", "text")
    shown = [line for line in capsys.readouterr().out.splitlines() if line.startswith("  !")]
    assert shown == example.splitlines()[2:]
