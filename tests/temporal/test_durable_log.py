import pytest

from agency import Agent, Log, Logged
from agency.temporal import DurableClient
from agency.testing import ScriptedClient

from support.helpers import calling

pytestmark = [pytest.mark.integration, pytest.mark.slow]


async def test_a_worker_s_log_has_the_workflow_s_turns(workflows, tmp_path):
    async def converse():
        clerk = Agent("clerk", client=DurableClient("main"))
        agent = Agent("boss", client=DurableClient("main"), tools=[clerk.as_tool("Looks.")], conversation="c")
        ids = []
        for _ in range(2):
            agent.listen("Go")
            await agent.respond()
            ids.append(agent.last_turn.id)
        return ids

    client = Logged(
        ScriptedClient(calling("clerk", message="Look"), "Found", "Done", "Again"), tmp_path / "db"
    )
    first, second = await workflows.run(converse, clients={"main": client})
    async with client, Log(tmp_path / "db") as log:
        turns = await log.turns(conversation="c")
        assert [(t.id, t.outcome, t.calls) for t in turns] == [(second, "ok", 1), (first, "ok", 3)]
        assert [call.record.agent for call in await log.calls(first)] == ["boss", "clerk", "boss"]
        await log.delete(conversation="c")
        assert await log.turns() == []
