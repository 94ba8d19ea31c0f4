"""A society of agents, after AIvilization: people who plan, invite others, talk, and build and use tools."""

from agency.systems.society._people import Person
from agency.systems.society._prompts import PROMPTS
from agency.systems.society._society import Society

__all__ = ["PROMPTS", "Person", "Society"]
