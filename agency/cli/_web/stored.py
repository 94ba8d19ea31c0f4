"""What the systems have stored, for the Stored panel to list and delete."""

import os
from dataclasses import dataclass

from agency._util.text import digest
from agency.cli._options import default_database, microagents_database
from agency.cli._web.conversation import Conversation
from agency.cli._web.systems import ROOT_NAMES, Systems
from agency.systems.microagents._store import MicroagentStore
from agency.systems.programs._memory import delete_action, latest_actions
from agency.systems.society._people import Member
from agency.systems.society._store import SocietyStore
from agency.systems.tasks._queue import latest_objectives

_LATEST = 30


@dataclass(frozen=True)
class Item:
    """`key` is unique within a kind, `about` is a line under the text, and `answer` is Markdown."""

    key: str
    text: str
    about: str = ""
    answer: str = ""


async def stored_items(conversation: Conversation, systems: Systems) -> dict[str, list[Item]]:
    """Return the items of each kind, the newest first. A database that is missing is not created."""
    items: dict[str, list[Item]] = {
        kind: [] for kind in ("objective", "microagent", "memory", "action", "starter")
    }
    if os.path.exists(path := default_database("tasks")):
        for row in await latest_objectives(path, _LATEST):
            about = f"{row['done']} of {row['tasks']} tasks done"
            if row["answer"] is None:
                about += ", not yet met" + ". The answer is an earlier run's." * bool(row["earlier_answer"])
            key, answer = digest(row["name"], row["objective"]), row["answer"] or row["earlier_answer"] or ""
            items["objective"].append(Item(key, row["objective"], about, answer))
    if os.path.exists(path := microagents_database()):
        store = MicroagentStore(path)
        starters = await store.starter_ids()
        for agent in reversed(await store.all()):
            about = (
                f"{agent.id}, uses: {agent.uses}, failures: {agent.failures}" + ", demoted" * agent.demoted
            )
            kind = "starter" if agent.id in starters else "microagent"
            items[kind].append(Item(agent.id, agent.purpose, about))
    if systems.society_of(conversation).exists():
        memories = await _society(conversation, systems).latest_memories(_LATEST)
        items["memory"] = [Item(str(number), text, person) for number, person, text in memories]
    if os.path.exists(path := await systems.programs_database()):
        items["action"] = [
            Item(digest(text), text) for text in dict.fromkeys(await latest_actions(path, _LATEST))
        ]
    return items


async def delete_item(kind: str, key: str, conversation: Conversation, systems: Systems) -> None:
    """Delete one of the items that `stored_items` gives."""
    item = next((i for i in (await stored_items(conversation, systems)).get(kind, []) if i.key == key), None)
    if item is None:
        raise ValueError("That is no longer listed. It may have been deleted.")
    if kind == "objective":
        path = default_database("tasks")
        for row in await latest_objectives(path, _LATEST):
            if digest(row["name"], row["objective"]) == key:
                await systems.delete_objective(row["name"], row["objective"])
    elif kind == "memory":
        if conversation.is_running:  # The run has its own copy, and would go on quoting the memory.
            raise ValueError("This society is at work. Wait for it, or cancel it.")
        await _society(conversation, systems).delete_memory(int(key))
    elif kind == "action":
        await delete_action(await systems.programs_database(), item.text)
    else:
        await MicroagentStore(microagents_database()).delete(key)


def _society(conversation: Conversation, systems: Systems) -> SocietyStore:
    return SocietyStore(systems.society_of(conversation), Member(name=ROOT_NAMES["Society"], persona=""))
