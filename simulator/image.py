"""What an entry's CTAs and warps start from: its variables' places, and its register file."""

from __future__ import annotations

from dataclasses import dataclass

from .lanes import Array
from .ptx import Entry, Variable
from .shared_memory import SHARED_BASE
from .statements import Statement


class Layout:
    """Where an entry's parameters and variables are, each within its state space."""

    def __init__(self, entry: Entry) -> None:
        self.variables = {variable.name: variable for variable in (*entry.parameters, *entry.variables)}
        self.offsets: dict[str, int] = {}
        shared = [variable for variable in entry.variables if variable.space == "shared"]
        self.parameter_bytes = self._place(entry.parameters, 0)
        self.local_bytes = self._place([item for item in entry.variables if item.space == "local"], 0)
        end = self._place([variable for variable in shared if variable.nbytes], SHARED_BASE)
        # All the arrays of unstated size are the dynamic shared memory, which follows the static.
        dynamic = [variable for variable in shared if not variable.nbytes]
        end += -end % max((variable.alignment for variable in dynamic), default=1)
        self._place(dynamic, end)
        self.static_shared_bytes = end - SHARED_BASE

    def _place(self, variables: list[Variable], end: int) -> int:
        for variable in variables:
            self.offsets[variable.name] = end = end + -end % variable.alignment
            end += variable.nbytes
        return end


@dataclass(frozen=True)
class Image:
    statements: list[Statement]
    layout: Layout
    initial_rows: Array
    uses_wgmma: bool
