"""Fakes for your tests: a scripted client, and a loopback server with scripted faults."""

from agency.testing.fake_server import FakeServer, Received
from agency.testing.scripted import ScriptedClient
from agency.testing.steps import Fault

__all__ = ["FakeServer", "Fault", "Received", "ScriptedClient"]
