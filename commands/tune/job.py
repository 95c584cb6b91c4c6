"""What is tuned: one entry of a spec, or one launch of a backward entry, on one workload."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from attnc._backward import BackwardEntries
from attnc._entries import Entries
from attnc._kernel import Kernel, MLAKernel
from attnc._mla_spec import LatentEntries, MLADecode, trace_mla
from attnc._spec import trace_spec
from attnc.compiler.graph import Problem
from attnc.compiler.lang.sources import Source
from attnc.compiler.lang.tracing import Trace
from attnc.compiler.schedule import Role, Schedule
from attnc.compiler.targets import Target, find_target
from attnc.errors import ArgumentError
from attnc.runtime.arrays import numpy_dtype
from attnc.runtime.choice import Situation
from attnc.runtime.signature import LARGEST_COUNT
from attnc.tunings.store import default_for

from ..backward import chosen_stages, with_backward
from ..spec_files import load_spec
from .subject import LaunchSubject, Subject

LARGEST_BATCH = 2**16
_ANY_SCHEDULE = Schedule(16, 16, (Role("any", 1, ()),))  # entries that have one do not consult the store


@dataclass(frozen=True)
class Workload:
    batch: int
    q_len: int
    kv_lens: tuple[int, ...]  # repeated to fill the batch

    def __post_init__(self) -> None:
        if not 0 < self.batch <= LARGEST_BATCH:
            raise ArgumentError(f"--batch is {self.batch}; give a number from 1 to {LARGEST_BATCH}")
        if not 0 < len(self.kv_lens) <= self.batch:
            raise ArgumentError(f"--kv-len has {len(self.kv_lens)} lengths; give from 1 to --batch of them")
        for option, lengths in (("--kv-len", self.kv_lens), ("--q-len", (self.q_len,))):
            if min(lengths) < 1 or self.batch * max(lengths) > LARGEST_COUNT:
                raise ArgumentError(
                    f"{option} is {','.join(map(str, lengths))}; give lengths from 1 to "
                    f"{LARGEST_COUNT // self.batch} for a batch of {self.batch}"
                )

    @property
    def lengths(self) -> np.ndarray:
        return np.resize(np.array(self.kv_lens, np.int32), self.batch)

    def __str__(self) -> str:
        return f"batch {self.batch}, q_len {self.q_len}, kv_len {','.join(map(str, self.kv_lens))}"


@dataclass(frozen=True)
class Request:
    """What the user asked for, as plain data from which another process makes the same job."""

    spec: str  # `specs.py` or `specs.py:name`
    batch: int
    q_len: int | None
    kv_lens: tuple[int, ...]
    target: str
    sm_count: int
    tables: Mapping[str, str] = field(default_factory=dict)  # .npy files, by the tables' names
    backward: bool = False
    launch: str | None = None  # of the backward entry. By default, the first


class Job:
    def __init__(self, request: Request) -> None:
        self.request, self.target = request, find_target(request.target)
        self.name, spec = load_spec(request.spec)
        self.spec = spec = with_backward(self.name, spec) if request.backward else spec
        self.trace = trace_mla(spec) if isinstance(spec, MLADecode) else trace_spec(spec)
        q_len = request.q_len
        if q_len is None:
            q_len = min(*request.kv_lens, spec.max_q_len or LARGEST_COUNT)
        self.workload = work = Workload(request.batch, q_len, request.kv_lens)
        if q_len > (spec.max_q_len or q_len):
            raise ArgumentError(
                f"--q-len is {q_len}, and {self.name} takes {spec.max_q_len} at most; lower it"
            )

        entries, total_q = self._entries(_ANY_SCHEDULE), work.batch * q_len
        ragged_keys = spec.ragged and spec.page_size is None
        keys = max(work.kv_lens) + -max(work.kv_lens) % (spec.page_size or 1)
        keys *= work.batch if getattr(spec, "indices", None) == "slots" else 1  # each has the whole pool
        # As in a call, the longest of ragged sequences is known only to be no longer than them all.
        situation = Situation(
            work.batch,
            min(total_q, spec.max_q_len or total_q) if spec.ragged else q_len,
            total_q,
            int(work.lengths.sum()) if ragged_keys else keys,
            request.sm_count,
            ragged_keys=ragged_keys,
        )
        variant = entries.choose(situation)._replace(in_pairs=self._entries(None).choose(situation).in_pairs)
        self.entry = variant.name
        self.problem = entries.inputs(variant)[0]
        self.default = self.forward_default = default_for(self.problem, self.target, self.entry)
        self.subject = self.forward = Subject(self.problem, self.target)
        self.launches: list[str] = []  # that the request stands for
        if request.backward:
            self._turn_backward(entries.backward(), situation)

    def _turn_backward(self, entries: BackwardEntries, situation: Situation) -> None:
        self.flags = entries.choose(situation._asdict())
        stages = chosen_stages(chain := entries.default_chain(self.flags), self.request.launch)
        if not stages:
            raise ArgumentError(f"{self.name}'s backward pass has no loop to tune; drop --backward")
        self.entry, self.problem, self.default = self.flags.name, entries.forward, stages[0].schedule
        self.subject = LaunchSubject(stages[0].problem, self.target, chain, stages[0].name)
        self.launches = [stage.name for stage in stages]

    @property
    def identity(self) -> tuple[Problem, Target, str, Problem | None]:
        """What the store knows it by."""
        return self.problem, self.target, self.entry, self.subject.problem if self.launches else None

    @property
    def held_length(self) -> int:
        """A sequence's tokens along the resident axis."""
        return self.workload.q_len if self.subject.problem.resident == "query" else max(self.workload.kv_lens)

    def each(self) -> list[Job]:
        """Return a job for each launch. They run one after another, so each can be tuned alone."""
        return [Job(replace(self.request, launch=name)) for name in self.launches] or [self]

    def _entries(self, schedule: Schedule | None) -> Any:
        if isinstance(self.spec, MLADecode):
            return LatentEntries(self.spec, self.trace, self.target, schedule)
        return Entries(self.spec, self.trace, self.target, schedule)

    def kernel(self, schedule: Schedule, trace: Trace) -> Any:
        """`trace` is this job's, with its tables moved to where the kernel will run."""
        entries = self._entries(self.forward_default if self.launches else schedule)
        if self.launches:
            entries.backward().insist_on(self.flags, {self.launches[0]: schedule})
        return (MLAKernel if isinstance(self.spec, MLADecode) else Kernel)(entries, trace)

    def tables(self) -> dict[str, Source]:
        """Return the trace's sources, each with a NumPy array."""
        named = {source.name for source in self.trace.sources.values() if source.name}
        for name in self.request.tables.keys() - named:
            raise ArgumentError(
                f"--table has {name!r}, which no function reads; the named tables are: "
                f"{', '.join(sorted(named)) or 'none'}"
            )
        return {
            name: replace(source, array=self._array(source)) for name, source in self.trace.sources.items()
        }

    def _array(self, source: Source) -> np.ndarray:
        array = source.array
        if source.name is not None:
            array = self._named_table(source.name, source)
        elif hasattr(array, "detach"):  # PyTorch, whose narrow floats NumPy cannot take
            array = array.detach().cpu()
            array = (array.double() if array.is_floating_point() else array).numpy()
        elif hasattr(array, "get"):  # CuPy
            array = array.get()
        return np.asarray(array).astype(numpy_dtype(source.dtype), order="C")

    def _named_table(self, name: str, source: Source) -> np.ndarray:
        if name not in self.request.tables:
            raise ArgumentError(
                f"{self.name} reads the table {name!r}, whose contents may decide the work; save a typical "
                f"one with numpy.save, and give --table {name}=FILE.npy"
            )
        path = Path(self.request.tables[name])
        try:
            with path.open("rb") as file:
                array = np.lib.format.read_array(file)
        except (OSError, ValueError, EOFError, MemoryError) as error:
            raise ArgumentError(
                f"--table {name}: cannot read {path} ({error}); write it with numpy.save"
            ) from None
        is_float = source.dtype[0] not in "iu" and source.dtype != "bool"
        if array.ndim != source.ndim or array.dtype.kind not in ("biuf" if is_float else "biu"):
            raise ArgumentError(
                f"--table {name}: {path} holds {array.dtype}{list(array.shape)}; "
                f"give a {source.ndim}-d array that converts to {source.dtype}"
            )
        return array
