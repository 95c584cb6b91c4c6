"""What the passes need to know about each GPU."""

from __future__ import annotations

from dataclasses import dataclass

from attnc.errors import ArgumentError, shown


@dataclass(frozen=True)
class Target:
    name: str
    capability: tuple[int, int]
    mma: str  # the tensor-core instruction family
    smem_bytes: int  # the most that one CTA may have
    tmem_columns: int
    sm_count: int  # of its best-known card, for choices that are made with no GPU at hand
    instructions: tuple[str, ...] = ()  # those that some target lacks, by their names in PTX

    def runs_on(self, capability: tuple[int, int]) -> bool:
        """A name that ends in "a" is for one GPU. Any later GPU's driver can compile another target's PTX."""
        return capability == self.capability or (not self.name.endswith("a") and capability > self.capability)


_SINCE_HOPPER = (
    "cluster",
    "cp.async.bulk",
    "cvt.e4m3x2",
    "elect",
    "griddepcontrol",
    "mbarrier.try_wait",
    "setmaxnreg",
    "stmatrix",
)
TARGETS = {
    target.name: target
    for target in (
        Target("sm_100a", (10, 0), "tcgen05", 232_448, 512, 148, (*_SINCE_HOPPER, "f32x2")),
        Target("sm_90a", (9, 0), "wgmma", 232_448, 0, 132, _SINCE_HOPPER),
        Target("sm_80", (8, 0), "mma_sync", 166_912, 0, 108),
    )
}
DEFAULT_TARGET = "sm_100a"


def find_target(name: str) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ArgumentError(f"target is {shown(name)}; use one of {', '.join(TARGETS)}")
    return TARGETS[name]
