"""Whole agent systems. Each takes an `Agent`, forks it for its roles, and has `async run(...)`."""

from agency.systems._run import Outcome
from agency.systems.react import ReAct

__all__ = ["Outcome", "ReAct"]
