"""Checks and times the schedules of a backward launch, as `trials.py` does a forward entry's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from attnc.compiler.schedule import Schedule

from ..verify.arithmetic import arithmetic_for
from ..verify.arrays import NUMPY, Arrays, TorchArrays
from ..verify.gradient_accuracy import by_name
from ..verify.gradients import random_gradients
from .inputs import Inputs
from .job import Job, Request
from .trials import differs, small_workload

# Of a row's largest value, plus the array's mean. Schedules differ only in the order of FP32 sums, which
# moves a BF16 result by a last place or two. One lost tile in a hundred moves it by a tenth.
LARGEST_DIFFERENCE = 2.0**-5


class GradientTrials:
    def __init__(self, request: Request, device: str | None) -> None:
        self._job = job = Job(request)
        self._arrays: Arrays = NUMPY if device is None else TorchArrays(device)
        inputs = self._inputs = Inputs(
            job, small_workload(job) if device is None else job.workload, self._arrays
        )
        self._keywords, has_lse = dict(inputs.arguments), len(job.trace.softmaxes) == 1
        results = job.kernel(job.default, inputs.trace)(**self._keywords, return_lse=has_lse)
        results = results if isinstance(results, tuple) else (results,)
        outs, lse = (results[:-1], results[-1]) if has_lse else (results, None)
        names = ("q", "kv_cache", "page_table", "kv_lens") if "kv_cache" in self._keywords else "qkv"
        operands = [self._keywords.pop(name) for name in names]
        self._leading = tuple(random_gradients(outs, operands[0], arrays=self._arrays)), *operands, outs, lse
        self._defaults = by_name(self._call(job.default)())

    def _call(self, schedule: Schedule) -> Callable[[], Any]:
        kernel = self._job.kernel(schedule, self._inputs.trace)
        words = -(-kernel.backward_workspace_bytes(*self._leading, **self._keywords) // 4)
        workspace = self._arrays.full((words,), math.nan, "f32")
        return partial(kernel.backward, *self._leading, **self._keywords, workspace=workspace)

    def fault_of(self, schedule: Schedule) -> str | None:
        """Say what is wrong with a schedule's gradients, if anything is."""
        call, spec = self._call(schedule), self._job.spec
        found = by_name(call())
        again = by_name(call()) if spec.batch_invariant or getattr(spec, "deterministic", False) else found
        try:
            return next(filter(None, (self._fault(name, found[name], again[name]) for name in found)), None)
        finally:
            # The next candidate is given this memory, and must not find the right answer in it.
            for gradient in (*found.values(), *again.values()):
                gradient[...] = math.nan

    def _fault(self, name: str, gradient: Any, again: Any) -> str | None:
        default = self._defaults[name]
        if 0 in default.shape:
            return None
        mean = float(abs(arithmetic_for(default).wide(default.reshape(-1)[: 1 << 26])).mean())
        if differs(gradient[None], default[None], mean, LARGEST_DIFFERENCE):
            return f"a row of d_{name} is not finite, or is far from the default schedule's"
        return None if bool((gradient == again).all()) else f"d_{name} does not repeat bit for bit"

    def time(self, schedules: Sequence[Schedule], rounds: int) -> list[list[float]]:
        """Return the seconds of the whole backward call, for each schedule in each round."""
        from ..bench.timing import Graph, time_in_turns

        graphs = {str(index): Graph(self._call(each)) for index, each in enumerate(schedules)}
        return list(time_in_turns(graphs, rounds).values())
