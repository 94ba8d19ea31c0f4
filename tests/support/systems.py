"""Scripting a system's model, and an embedder that needs none."""

import json
import re
import zlib

from agency import Agent
from agency.testing import ScriptedClient


class Words:
    """Texts are near when they share words."""

    def __init__(self, model="words", size=512):
        self.model, self.size, self.seen = model, size, []

    async def embed(self, texts):
        self.seen += texts
        vectors = [[0.0] * self.size for _ in texts]
        for vector, text in zip(vectors, texts, strict=True):
            for word in re.findall(r"\w+", text.lower()):
                vector[zlib.crc32(word.encode()) % self.size] += 1
        return vectors


def filled(**fields):
    return json.dumps(fields)


def scripted(*steps, name="a", default=None, **options):
    client = ScriptedClient(*steps, default=default)
    return Agent(name, client=client, **options), client


def prompts(client):
    return [request.messages[-1].text for request in client.requests]


def roles(outcome):
    """Who was asked, in order."""
    replies = [e for e in outcome.events if e.kind == "message" and e.data["role"] == "assistant"]
    return [event.agent for event in replies]


def of_kind(outcome, kind):
    return [event.text for event in outcome.events if event.kind == kind]
