"""A launch plan: what the host must do to run one entry, as plain data.

Every number in a plan is a *formula*: a Python expression made of names, numbers, `+ - * // %`,
comparisons, `a if c else b`, `min`, `max` and `cdiv`. It reads the names that the kernel's signature binds
(`signature.py`), and these:

- `sm_count`: the GPU's SMs, but no more than the CTAs of the clusters that fit at once, if a launch has any.
- `l2_bytes`.
- `workspace`: the address of `workspace_bytes` bytes of any content, aligned to 256.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

Formula = str


@dataclass(frozen=True)
class Scalar:
    kind: str  # "i32", "i64", "f32" or "pointer"
    value: Formula


@dataclass(frozen=True)
class TensorMap:
    """A tiled tensor map, passed by value. Reads out of bounds give zeros."""

    address: Formula
    element_bytes: int
    dims: tuple[Formula, ...]  # innermost first
    strides: tuple[Formula, ...]  # in bytes, of dims[1:]
    box: tuple[int, ...]
    swizzle: int


@dataclass(frozen=True)
class Launch:
    function: str
    grid: tuple[Formula, ...]  # x, y, z; skipped if any is 0
    threads: int
    shared_bytes: int
    parameters: tuple[Scalar | TensorMap, ...]
    roles: dict[str, tuple[int, ...]]  # each role's first warp, and one past its last
    cluster: int = 1  # CTAs along x
    # May start before the plan's previous launch ends, and waits for that by itself. Ignored if that one is
    # skipped: it would then overlap whatever writes its inputs.
    overlaps: bool = False


@dataclass(frozen=True)
class Plan:
    workspace_bytes: Formula
    launches: tuple[Launch, ...]  # in stream order

    def formulas(self) -> Iterator[Formula]:
        yield self.workspace_bytes
        for launch in self.launches:
            yield from launch.grid
            for each in launch.parameters:
                yield from (
                    [each.value] if isinstance(each, Scalar) else [each.address, *each.dims, *each.strides]
                )

    def substituted(self, names: Mapping[str, Formula]) -> Plan:
        """Return the plan with each of `names` written out as its formula."""

        def one(formula: Formula) -> Formula:
            return re.sub(
                r"\w+", lambda name: f"({names[name[0]]})" if name[0] in names else name[0], formula
            )

        def several(formulas: tuple[Formula, ...]) -> tuple[Formula, ...]:
            return tuple(map(one, formulas))

        def parameter(each: Scalar | TensorMap) -> Scalar | TensorMap:
            if isinstance(each, Scalar):
                return replace(each, value=one(each.value))
            return replace(
                each, address=one(each.address), dims=several(each.dims), strides=several(each.strides)
            )

        launches = (
            replace(launch, grid=several(launch.grid), parameters=tuple(map(parameter, launch.parameters)))
            for launch in self.launches
        )
        return Plan(one(self.workspace_bytes), tuple(launches)) if names else self

    @staticmethod
    def from_data(data: dict[str, Any]) -> Plan:
        """Invert `dataclasses.asdict`, also after a trip through JSON."""
        launches = tuple(_launch(launch) for launch in data["launches"])
        return Plan(data["workspace_bytes"], launches)


def _frozen(data: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in data.items()}


def _launch(data: dict[str, Any]) -> Launch:
    parameters = [Scalar(**p) if "kind" in p else TensorMap(**_frozen(p)) for p in data["parameters"]]
    return Launch(**_frozen({**data, "parameters": parameters, "roles": _frozen(data["roles"])}))
