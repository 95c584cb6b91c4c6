import ctypes

import numpy as np
import pytest

from attnc import _attention, _merge, simulator
from attnc.compiler import cache

from . import probe_plan


class Recorder:
    """Stands in for the compiler and the simulator, and keeps what each was given."""

    def __init__(self):
        self.problems, self.launches, self.plan, self.on_launch = [], [], {}, None

    def compile(self, problem, target, schedule=None):
        self.problems.append(problem)
        return probe_plan.compiled(**self.plan)

    def launch(self, ptx, entry, *, params, memory, **options):
        bound = probe_plan.unpack(params)
        # Copies and scratch memory are freed when the call returns.
        bound.memory = {region.name: region.data.tobytes() for region in memory._regions}
        bound.ptx, bound.options = ptx, options
        self.launches.append(bound)
        return self.on_launch(bound) if self.on_launch else None

    @property
    def last(self):
        return self.launches[-1]

    def contents(self, name, dtype):
        return np.frombuffer(self.last.memory[name], dtype).tolist()

    def copy_q_to_out(self):
        self.on_launch = lambda bound: ctypes.memmove(bound.out, bound.q, len(bound.memory["out"]))


@pytest.fixture
def recorder(monkeypatch):
    recorder = Recorder()
    monkeypatch.setattr(cache, "load_or_compile", recorder.compile)
    monkeypatch.setattr(cache, "load_or_compile_merge", recorder.compile)
    monkeypatch.setattr(_merge, "_executor", _merge._executor.__wrapped__)
    monkeypatch.setattr(simulator, "launch", recorder.launch)
    monkeypatch.setattr(_attention._recall, "_entries", {})
    monkeypatch.setattr(_attention._recall, "_kernels", {})
    return recorder
