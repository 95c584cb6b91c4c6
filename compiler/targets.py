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
    packed_f32: bool  # has f32x2 arithmetic

    def runs_on(self, capability: tuple[int, int]) -> bool:
        """A name that ends in "a" is for one GPU. Any later GPU's driver can compile another target's PTX."""
        return capability == self.capability or (not self.name.endswith("a") and capability > self.capability)


TARGETS = {
    target.name: target
    for target in (
        Target("sm_100a", (10, 0), "tcgen05", smem_bytes=232_448, tmem_columns=512, packed_f32=True),
        Target("sm_90a", (9, 0), "wgmma", smem_bytes=232_448, tmem_columns=0, packed_f32=False),
        Target("sm_80", (8, 0), "mma_sync", smem_bytes=166_912, tmem_columns=0, packed_f32=False),
    )
}
DEFAULT_TARGET = "sm_100a"


def find_target(name: str) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ArgumentError(f"target is {shown(name)}; use one of {', '.join(TARGETS)}")
    return TARGETS[name]
