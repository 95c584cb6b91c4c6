"""Run PTX on the CPU, with the asynchrony of Hopper and Blackwell modelled and checked.

See docs/simulator.md.
"""

from .errors import (
    Deadlock,
    IllegalInstruction,
    InvalidLaunch,
    Misaligned,
    MissingFence,
    OutOfBounds,
    Race,
    RegisterBudget,
    SimulationError,
    TensorMemoryFault,
    Uninitialized,
    Unsupported,
)
from .launch import OMISSIONS, Result, launch
from .memory import Memory
from .tensor_map import encode_tensor_map
from .trace import InFlight, Moment, Trace

__all__ = [
    "OMISSIONS",
    "Deadlock",
    "IllegalInstruction",
    "InFlight",
    "InvalidLaunch",
    "Memory",
    "Misaligned",
    "MissingFence",
    "Moment",
    "OutOfBounds",
    "Race",
    "RegisterBudget",
    "Result",
    "SimulationError",
    "TensorMemoryFault",
    "Trace",
    "Uninitialized",
    "Unsupported",
    "encode_tensor_map",
    "launch",
]
