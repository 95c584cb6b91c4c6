"""What the entries of a kernel, of its backward pass and of a bundle have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence

from attnc.bundles.contents import Build
from attnc.compiler.chain import Chain
from attnc.compiler.compiled import Compiled
from attnc.compiler.graph import Problem
from attnc.compiler.schedule import Schedule
from attnc.compiler.targets import Target
from attnc.kernels.signatures import PARTIALS
from attnc.runtime.call import Call
from attnc.runtime.entry import Architecture, Entry
from attnc.runtime.executor import Executor
from attnc.runtime.formulas import Names
from attnc.runtime.signature import Signature

from .errors import ArgumentError

Inputs = tuple[Problem, Target, Schedule]  # what the pipeline takes to compile an entry
AnyInputs = Inputs | tuple[Chain, Target]


class EntrySet(Mapping[str, Compiled]):
    """Each entry's name, with its `ptx`, `cubin` and `report`, whether it is compiled here or loaded."""

    has_backward = False

    def __init__(self, signature: Signature, cache_format: str | None, target: Architecture) -> None:
        self.signature, self.cache_format = signature, cache_format
        self.executor = Executor(signature, self._entry_for, target)

    @abstractmethod
    def main_entry(self) -> Compiled: ...

    def ir(self, after: str) -> str:
        """Return the main entry's MLIR after a pass."""
        raise ArgumentError("a bundle keeps no IR; compile its spec with attnc.compile to see it")

    @abstractmethod
    def pipeline_inputs(self) -> Sequence[AnyInputs]:
        """Return what must be compiled for `builds`."""

    @abstractmethod
    def builds(self, compiled: Callable[[AnyInputs], Compiled]) -> dict[str, Build]:
        """Return all that a bundle keeps for each target."""

    def backward(self, names: frozenset[str] | None = None) -> EntrySet:
        """Return entries that compute at least the gradients of the inputs with these names, or all."""
        raise ArgumentError("this kernel has no backward pass; compile it with backward=True")

    @abstractmethod
    def _runnable_for(self, call: Call, names: Names) -> Entry: ...

    def _entry_for(self, call: Call, sm_count: int) -> Entry:
        entry = self._runnable_for(call, call.names | {"sm_count": sm_count})
        if call.names.get("return_partials") and not set(PARTIALS) <= entry.packer.addresses:
            raise ArgumentError(
                "return_partials is set, but this kernel's schedule does not split keys; "
                "compile with a schedule that does, or with none"
            )
        return entry

    def __repr__(self) -> str:
        return f"<entries {', '.join(self)}>"
