"""Checks and times a job's schedules. It runs in a worker, as a faulty kernel can ruin its process."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from attnc.compiler.schedule import Schedule

from ..verify.accuracy import judge
from ..verify.arithmetic import arithmetic_for
from ..verify.arrays import NUMPY, Arrays, TorchArrays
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
        self._inputs = Inputs(job, _small(job) if device is None else job.workload, arrays)
        self._expected = expected_of(job, self._inputs)
        self._default_out = self._run(job.default)[0]

    def _kernel(self, schedule: Schedule) -> Any:
        return self._job.kernel(schedule, self._inputs.trace)

    def _run(self, schedule: Schedule) -> tuple[Any, Any]:
        out, has_lse = self._inputs.poisoned_out(), len(self._job.trace.softmaxes) == 1
        results = self._kernel(schedule)(**self._inputs.arguments, out=out, return_lse=has_lse)
        return out, results[-1] if has_lse else None

    def fault_of(self, schedule: Schedule) -> str | None:
        """Say what is wrong with a schedule's result, if anything is."""
        out, lse = self._run(schedule)
        expected, work = self._expected, self._inputs.work
        # Under a causal mask the first rows are large, and their tolerance would hide errors in the rest.
        early = expected.tokens % work.q_len < work.q_len // 8
        for rows in (early, ~early):
            if rows.any() and not (verdict := judge(expected.only(rows), out, lse)).passed:
                return str(verdict)
        if _differs_grossly(out, self._default_out):
            return "a row is not finite, or is far from the default schedule's"
        if self._job.spec.batch_invariant and work.batch > 1:
            alone = self._kernel(schedule)(**first_sequence(self._inputs.arguments))
            alone = alone[0] if isinstance(alone, tuple) else alone
            if not bool((alone == out[: len(alone)]).all()):
                return "a sequence's bits depend on the rest of the batch"
        return None

    def time(self, schedules: Sequence[Schedule], rounds: int) -> list[list[float]]:
        """Return each schedule's seconds in each round."""
        from ..bench.timing import Graph, time_in_turns

        arguments = {**self._inputs.arguments, "out": self._inputs.poisoned_out()}
        calls = {str(index): partial(self._kernel(each), **arguments) for index, each in enumerate(schedules)}
        return list(time_in_turns({name: Graph(call) for name, call in calls.items()}, rounds).values())


def _differs_grossly(out: Any, other: Any) -> bool:
    arithmetic = arithmetic_for(out)
    first, second = (array.reshape(-1, array.shape[-1]) for array in (out, other))
    step = _ELEMENTS_AT_ONCE // first.shape[1]
    for start in range(0, len(first), step):
        a, b = (arithmetic.wide(array[start : start + step]) for array in (first, second))
        difference, size = (arithmetic.module.amax(abs(values), -1) for values in (a - b, b))
        if not bool((difference <= GROSS_DIFFERENCE * size).all()):
            return True
    return False


def _small(job: Job) -> Workload:
    work = job.workload
    batch, rows = min(work.batch, _SIMULATED_BATCH), max(_SIMULATED_ROWS // job.problem.q_heads, 1)
    return Workload(
        batch, min(work.q_len, rows), tuple(min(n, _SIMULATED_KEYS) for n in work.kv_lens[:batch])
    )
