"""Graph programs, after HybridAGI: a graph says which prompt comes next, and the model fills in each step."""

from agency.systems.programs._cypher import Edge, ProgramError
from agency.systems.programs._examples import Optimization
from agency.systems.programs._prompts import PROMPTS
from agency.systems.programs.interpreter import Interpreter, ProgramOutcome
from agency.systems.programs.library import Programs
from agency.systems.programs.optimizer import optimize
from agency.systems.programs.program import Node, Program

__all__ = [
    "PROMPTS",
    "Edge",
    "Interpreter",
    "Node",
    "Optimization",
    "Program",
    "ProgramError",
    "ProgramOutcome",
    "Programs",
    "optimize",
]
