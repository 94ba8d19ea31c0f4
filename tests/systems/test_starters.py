"""The starter agents. Their samples get made-up answers in each service's shape, and reach no network."""

import json
import re
import sqlite3
import tomllib
from contextlib import closing
from importlib.resources import files
from itertools import combinations
from urllib.parse import parse_qsl, urlsplit

import pytest

from agency import ToolError
from agency.systems import Microagents
from agency.tools import Sandbox
from agency.vectors._base import embed

from support.systems import Words, scripted

STARTERS = tomllib.loads(files("agency.systems.microagents").joinpath("starters.toml").read_text("utf-8"))
FIRST_SIX = ["calculate", "dates", "count", "wiki", "weather", "currency"]
WITHOUT_CODE = ["summarise", "translate"]
WITH_FILES = ["table", "files"]

DAILY = {
    "time": ["2026-01-02", "2026-01-03"],
    "temperature_2m_min": [-8.5, -6.0],
    "temperature_2m_max": [-2.0, 0.5],
    "precipitation_sum": [0.0, 3.2],
    "sunrise": ["2026-01-02T09:18", "2026-01-03T09:17"],
    "sunset": ["2026-01-02T15:24", "2026-01-03T15:26"],
}
TOWER = {"name": "Eiffel Tower", "city": "Paris", "country": "France"}
REPOSITORY = {
    "description": "A language.",
    "language": "Python",
    "stargazers_count": 7,
    "pushed_at": "2026-01-02T03:04:05Z",
}
TOWN = (
    "https://geocoding-api.open-meteo.com/v1/search?name=Oslo&count=1",
    {"results": [{"name": "Oslo", "latitude": 59.9, "longitude": 10.7}]},
)

# For each starter, the URLs that its sample must ask for, in order, with their answers.
EXCHANGES = {
    "wiki": [
        (
            "https://en.wikipedia.org/w/api.php?action=query&format=json&formatversion=2&generator=search"
            "&gsrsearch=Ada+Lovelace&gsrlimit=1&prop=extracts&exintro=1&explaintext=1",
            {"query": {"pages": [{"title": "Ada", "extract": "A mathematician."}]}},
        )
    ],
    "weather": [
        TOWN,
        (
            "https://api.open-meteo.com/v1/forecast?latitude=59.9&longitude=10.7"
            "&current=temperature_2m,wind_speed_10m",
            {"current": {"temperature_2m": -3, "wind_speed_10m": 12}},
        ),
    ],
    "currency": [
        (
            "https://api.frankfurter.dev/v1/latest?base=USD&symbols=EUR",
            {"base": "USD", "date": "2026-01-02", "rates": {"EUR": 0.9}},
        )
    ],
    "forecast": [
        TOWN,
        (
            "https://api.open-meteo.com/v1/forecast?latitude=59.9&longitude=10.7&timezone=auto&forecast_days=2"
            "&daily=temperature_2m_min,temperature_2m_max,precipitation_sum,sunrise,sunset",
            {"timezone": "Europe/Oslo", "daily": DAILY},
        ),
    ],
    "place": [
        (
            "https://photon.komoot.io/api/?q=Eiffel+Tower,+Paris&limit=1&lang=en",
            {
                "features": [
                    {"geometry": {"type": "Point", "coordinates": [2.29, 48.86]}, "properties": TOWER}
                ]
            },
        )
    ],
    "time": [
        (
            "https://timeapi.io/api/Time/current/zone?timeZone=Asia/Tokyo",
            {"dateTime": "2026-01-02T09:30:15.1234567", "timeZone": "Asia/Tokyo", "dayOfWeek": "Friday"},
        )
    ],
    "country": [
        (
            "https://api.worldbank.org/v2/country/KE/indicator/SP.POP.TOTL?format=json&mrnev=1",
            [{"page": 1}, [{"country": {"id": "KE", "value": "Kenya"}, "date": "2024", "value": 56000000}]],
        )
    ],
    "holidays": [
        (
            "https://date.nager.at/api/v3/PublicHolidays/2026/DE",
            [
                {"date": "2026-01-01", "name": "New Year's Day", "global": True, "counties": None},
                {"date": "2026-01-06", "name": "Epiphany", "global": False, "counties": ["DE-BY"]},
            ],
        )
    ],
    "define": [
        (
            "https://api.dictionaryapi.dev/api/v2/entries/en/harbour",
            [
                {"meanings": [{"partOfSpeech": "noun", "definitions": [{"definition": "A port."}]}]},
                {"meanings": [{"partOfSpeech": "verb", "definitions": [{"definition": "To shelter."}]}]},
            ],
        )
    ],
    "books": [
        (
            "https://openlibrary.org/search.json?q=Middlemarch&limit=5"
            "&fields=title,author_name,first_publish_year",
            {
                "docs": [
                    {"title": "Middlemarch", "author_name": ["George Eliot"], "first_publish_year": 1871},
                    {"title": "Notes"},
                ]
            },
        )
    ],
    "papers": [
        (
            "https://api.crossref.org/works?query.bibliographic=coral+bleaching&rows=5&select=title,issued,DOI",
            {
                "message": {
                    "items": [
                        {"title": ["Warm reefs"], "issued": {"date-parts": [[2020, 5]]}, "DOI": "10.5555/1"},
                        {"issued": {"date-parts": [[None]]}, "DOI": "10.5555/2"},
                    ]
                }
            },
        )
    ],
    "news": [
        (
            "https://hn.algolia.com/api/v1/search?tags=front_page&hitsPerPage=10",
            {
                "hits": [
                    {"title": "A compiler", "points": 120, "url": "https://example.com/c"},
                    {"title": "Ask HN: Why?", "points": 8},
                ]
            },
        )
    ],
    "crypto": [
        (
            "https://api.coinbase.com/v2/prices/BTC-USD/spot",
            {"data": {"amount": "50000.25", "base": "BTC", "currency": "USD"}},
        )
    ],
    "earthquakes": [
        (
            "https://earthquake.usgs.gov/earthquakes/feed/v1.0/summary/4.5_week.geojson",
            {
                "features": [
                    {"properties": {"mag": 4.6, "place": "Fiji region", "time": 1767312000500}},
                    {"properties": {"mag": None, "place": None, "time": 1767268800000}},
                    {"properties": {"mag": 6.1, "place": "Banda Sea", "time": 1767225600000}},
                ]
            },
        )
    ],
    "github": [("https://api.github.com/repos/python/cpython", {"id": 1, "private": False} | REPOSITORY)],
    "page": [("https://example.com/", "A short page.")],
    "ip": [
        (
            "https://ipwho.is/8.8.8.8",
            {"success": True, "city": "San Jose", "region": "California", "country": "United States"},
        )
    ],
}

PRINTED = {
    "calculate": "3289.83 2598960",
    "dates": "328 Wednesday",
    "count": "4 2",
    "wiki": "Ada A mathematician.",
    "weather": "Oslo {'temperature_2m': -3, 'wind_speed_10m': 12}",
    "currency": "225.0 2026-01-02",
    "units": "42.16 km 20.0 C",
    "table": "3 4.0 2.5 8.0",
    "formats": '[{"item": "pear", "colour": "green"}, {"item": "plum", "colour": "purple"}]',
    "patterns": "['2024-03-05', '2024-03-08'] Ordered on ####-##-##, sent on ####-##-##.",
    "files": "Buy tea.\nWater the plants.",
    "distance": "344 km",
    "forecast": f"Oslo {DAILY}",
    "place": f"{TOWER} latitude 48.86 longitude 2.29",
    "time": "Asia/Tokyo Friday 2026-01-02T09:30",
    "country": "Kenya 56000000 2024",
    "holidays": "2026-01-01 New Year's Day nationwide\n2026-01-06 Epiphany ['DE-BY']",
    "define": "noun ['A port.']\nverb ['To shelter.']",
    "books": "Middlemarch ['George Eliot'] 1871\nNotes None None",
    "papers": "['Warm reefs'] 2020 10.5555/1\nNone None 10.5555/2",
    "news": "A compiler 120 https://example.com/c\nAsk HN: Why? 8 None",
    "crypto": "50000.25 USD",
    "earthquakes": "6.1 Banda Sea 2026-01-01 00:00:00\n4.6 Fiji region 2026-01-02 00:00:00\n"
    "None None 2026-01-01 12:00:00",
    "github": str(REPOSITORY),
    "page": "13 A short page.",
    "ip": "['San Jose', 'California', 'United States']",
}


def samples(id):
    return re.findall("```python\n(.*?)```", STARTERS[id]["prompt"], re.S)


def parts(url):
    split = urlsplit(url)
    return split.scheme, split.netloc, split.path, sorted(parse_qsl(split.query))


def team(path):
    return Microagents(scripted()[0], path=path, embedder=Words())


@pytest.mark.parametrize("interpreter", ["sandbox", "cpython"])
@pytest.mark.parametrize("id", PRINTED)
async def test_a_sample_asks_its_service_and_prints_the_value(id, interpreter, tmp_path, monkeypatch, capsys):
    exchanges, asked = EXCHANGES.get(id, []), []

    def fetch(url: str) -> str:
        """Give the next stand-in answer."""
        _, body = exchanges[len(asked)]
        asked.append(url)
        return body if isinstance(body, str) else json.dumps(body)

    (tmp_path / "sales.csv").write_text("item,price\npear,1.5\nfig,\nplum,8\nlime,2.5\n")
    (tmp_path / "notes.txt").write_text("Buy tea.\n")
    [code] = samples(id)
    if interpreter == "sandbox":
        options = {"workspace": tmp_path} if id in WITH_FILES else {}
        printed = await Sandbox(functions=[fetch], **options).execute(code)
    else:
        monkeypatch.chdir(tmp_path)
        exec(code, {"fetch": fetch})
        printed = capsys.readouterr().out.rstrip("\n")
    assert [parts(url) for url in asked] == [parts(url) for url, _ in exchanges]
    assert printed == PRINTED[id]


@pytest.mark.parametrize("id", WITH_FILES)
async def test_a_starter_for_files_is_told_that_there_may_be_no_workspace(id, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sales.csv").write_text("item,price\npear,1.5\n")
    assert "There may be no workspace" in STARTERS[id]["prompt"]
    with pytest.raises(ToolError):
        await Sandbox().execute(*samples(id))
    assert not (tmp_path / "notes.txt").exists()


def test_every_sample_is_tested_and_only_those_that_fetch_need_the_web():
    assert len(STARTERS) == 28
    assert {id: len(samples(id)) for id in STARTERS} == dict.fromkeys(PRINTED, 1) | dict.fromkeys(
        WITHOUT_CODE, 0
    )
    assert {id for id, fields in STARTERS.items() if fields.get("needs_web")} == EXCHANGES.keys()
    assert not any("http://" in fields["prompt"] for fields in STARTERS.values())


def test_purposes_are_short_and_distinct():
    purposes = [fields["purpose"] for fields in STARTERS.values()]
    for purpose in purposes:
        assert 0 < len(purpose) <= 40, purpose
        assert ";" not in purpose  # It separates the purposes in a prompt.
    for one, other in combinations([set(purpose.lower().split()) for purpose in purposes], 2):
        assert len(one & other) < len(one | other) / 2, (one, other)


@pytest.mark.integration
async def test_no_purpose_is_near_enough_to_another_to_be_reused_for_it(real_embedder):
    purposes = [fields["purpose"] for fields in STARTERS.values()]
    vectors = dict(zip(purposes, await embed(real_embedder, purposes), strict=True))
    assert [pair for pair in combinations(purposes, 2) if vectors[pair[0]] @ vectors[pair[1]] >= 0.8] == []


async def test_a_database_with_the_first_six_gains_the_others_and_a_deleted_starter_stays_away(tmp_path):
    path = tmp_path / "agents.db"
    await team(path).agents()
    later = [(id,) for id in STARTERS if id not in FIRST_SIX]
    with closing(sqlite3.connect(path)) as database, database:
        database.executemany("DELETE FROM microagents WHERE id = ?", later)
        database.executemany("DELETE FROM starters_added WHERE id = ?", later)
        database.execute("UPDATE microagents SET uses = 3 WHERE id = 'dates'")
        assert [id for (id,) in database.execute("SELECT id FROM microagents ORDER BY rowid")] == FIRST_SIX
    await team(path).delete("wiki")

    agents = await team(path).agents()
    assert [agent.id for agent in agents] == [id for id in STARTERS if id != "wiki"]
    assert {agent.id: agent.uses for agent in agents if agent.uses} == {"dates": 3}

    await team(path).delete("books")
    assert {agent.id for agent in await team(path).agents()} == STARTERS.keys() - {"wiki", "books"}
