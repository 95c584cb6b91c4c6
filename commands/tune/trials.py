"""Checks and times a job's schedules. It runs in a worker, as a faulty kernel can ruin its process."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from attnc.compiler.schedule import Schedule

from ..verify.accuracy import judge
from ..verify.arithmetic import arithmetic_for
from ..verify.arrays import NUMPY, Arrays, TorchArrays
from ..verify.reference import Expected
from ..verify.scenario import first_sequence
from .expected import expected_of
from .inputs import Inputs
from .job import Job, Request, Workload

# Rows outside the sample are compared with the default's. This share of a row's largest value is far more
# than rounding explains, and far less than a lost or misplaced tile does.
GROSS_DIFFERENCE = 0.25
_ELEMENTS_AT_ONCE = 1 << 26
# A few tiles in each direction, so that the simulator takes seconds.
_SIMULATED_BATCH, _SIMULATED_ROWS, _SIMULATED_KEYS = 2, 4096, 600


class Trials:
    def __init__(self, request: Request, device: str | None) -> None:
        """`device` is PyTorch's. With none, a small workload runs in the simulator."""
        self._job = job = Job(request)
        arrays: Arrays = NUMPY if device is None else TorchArrays(device)
        self._inputs = Inputs(job, small_workload(job) if device is None else job.workload, arrays)
        self._expected = [expected_of(job, self._inputs, number) for number in range(len(job.trace.outputs))]
        self._default_outs = self._run(job.default)[0]

    def _kernel(self, schedule: Schedule) -> Any:
        return self._job.kernel(schedule, self._inputs.trace)

    def _run(self, schedule: Schedule) -> tuple[tuple[Any, ...], Any]:
        outs, has_lse = self._inputs.poisoned_outs(), len(self._job.trace.softmaxes) == 1
        results = self._kernel(schedule)(**self._inputs.arguments, out=outs, return_lse=has_lse)
        return outs, results[-1] if has_lse else None

    def fault_of(self, schedule: Schedule) -> str | None:
        """Say what is wrong with a schedule's result, if anything is."""
        (outs, lse), work = self._run(schedule), self._inputs.work
        for expected, out, default in zip(self._expected, outs, self._default_outs, strict=True):
            # Under a causal mask the first rows are large, and their tolerance would hide errors in the rest.
            early = expected.tokens % work.q_len < work.q_len // 8
            for rows in (early, ~early):
                if rows.any() and not (verdict := judge(expected.only(rows), out, lse)).passed:
                    return str(verdict)
            if differs(out, default, _least_size(expected), GROSS_DIFFERENCE):
                return "a row is not finite, or is far from the default schedule's"
            lse = None  # it is judged with the first output
        if self._job.spec.batch_invariant and work.batch > 1:
            alone = self._kernel(schedule)(**first_sequence(self._inputs.arguments))
            for own, out in zip(alone if isinstance(alone, tuple) else [alone], outs, strict=True):
                if not bool((own == out[: len(own)]).all()):
                    return "a sequence's bits depend on the rest of the batch"
        return None

    def time(self, schedules: Sequence[Schedule], rounds: int) -> list[list[float]]:
        """Return each schedule's seconds in each round."""
        from ..bench.timing import Graph, time_in_turns

        arguments = {**self._inputs.arguments, "out": self._inputs.poisoned_outs()}
        calls = {str(index): partial(self._kernel(each), **arguments) for index, each in enumerate(schedules)}
        return list(time_in_turns({name: Graph(call) for name, call in calls.items()}, rounds).values())


def _least_size(expected: Expected) -> float:
    """A row of one value may be near zero by chance, so the other rows set its scale."""
    finite = abs(expected.out[np.isfinite(expected.out)])
    return float(finite.mean()) if expected.out.shape[-1] == 1 and finite.size else 0.0


def differs(out: Any, other: Any, least_size: float, share: float) -> bool:
    arithmetic = arithmetic_for(out)
    first, second = (array.reshape(-1, array.shape[-1]) for array in (out, other))
    step, xp = _ELEMENTS_AT_ONCE // first.shape[1], arithmetic.module
    for start in range(0, len(first), step):
        a, b = (arithmetic.wide(array[start : start + step]) for array in (first, second))
        a, b = (xp.where((a == b) & xp.isinf(b), 0.0, each) for each in (a, b))  # as the maximum of no scores
        difference, size = (xp.amax(abs(values), -1) for values in (a - b, b))
        if not bool((difference <= share * (size + least_size)).all()):
            return True
    return False


def small_workload(job: Job) -> Workload:
    work = job.workload
    batch, rows = min(work.batch, _SIMULATED_BATCH), max(_SIMULATED_ROWS // job.problem.q_heads, 1)
    return Workload(
        batch, min(work.q_len, rows), tuple(min(n, _SIMULATED_KEYS) for n in work.kv_lens[:batch])
    )
