import asyncio
import sys

import pytest

from agency import AgencyError
from agency._storage.database import Database

INSERT = "INSERT INTO numbers VALUES (?)"


@pytest.fixture
async def database(tmp_path):
    database = Database(tmp_path / "a.db", "numbers", 1, "CREATE TABLE IF NOT EXISTS numbers (n UNIQUE)")
    yield database
    await database.aclose()


async def test_many_tasks_may_run_one_statement_at_once(database):
    # A cursor that is freed on the loop's thread resets a statement that the next task is using.
    async def add(first):
        for start in range(first, first + 2000, 100):
            await database.execute_many(INSERT, [(n,) for n in range(start, start + 100)])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        await asyncio.gather(*map(add, range(0, 50_000, 2000)))
    finally:
        sys.setswitchinterval(interval)
    assert len(await database.execute("SELECT n FROM numbers")) == 50_000


async def test_rows_are_written_together_or_not_at_all(database):
    with pytest.raises(AgencyError, match="UNIQUE"):
        await database.execute_many(INSERT, [(1,), (2,), (1,)])
    assert await database.execute("SELECT n FROM numbers") == []
