"""What the passes need to know about each GPU."""

from __future__ import annotations

from dataclasses import dataclass, replace

from attnc.errors import ArgumentError, shown

LEAST_SMEM_BYTES = 101_376  # of any GPU from compute capability 8.0, such as an RTX 4090 or 5090
_ON = "_on_"


@dataclass(frozen=True)
class Target:
    name: str
    capability: tuple[int, int]
    mma: str  # the tensor-core instruction family
    smem_bytes: int  # the most that one CTA may have
    tmem_columns: int
    sm_count: int  # of its best-known card, for choices that are made with no GPU at hand
    instructions: tuple[str, ...] = ()  # those that some target lacks, by their names in PTX
    exponentials_a_cycle: int = 16  # on one SM
    llvm_chip: str | None = None  # the target that LLVM is to write PTX for, if it is not this one

    @property
    def architecture(self) -> str:
        """Its name in PTX and for ptxas."""
        return self.name.rpartition(_ON)[2]

    @property
    def is_portable(self) -> bool:
        """A name that ends in "a" is for one GPU. Any later GPU's driver can compile another target's PTX."""
        return not self.name.endswith("a")

    @property
    def sure_smem_bytes(self) -> int:
        """What every GPU that it runs on gives a CTA."""
        return LEAST_SMEM_BYTES if self.is_portable else self.smem_bytes

    def runs_on(self, capability: tuple[int, int]) -> bool:
        return capability == self.capability or (self.is_portable and capability > self.capability)

    def standing_in_for(self, other: Target) -> Target:
        """Return a target that has the other's schedules and limits, and this one's code."""
        common = tuple(name for name in other.instructions if name in self.instructions)
        name = f"{other.name}{_ON}{self.name}"
        return replace(other, name=name, capability=self.capability, instructions=common, llvm_chip=self.name)


_SINCE_HOPPER = (
    "cp.async.bulk",
    "cvt.e4m3x2",
    "elect",
    "griddepcontrol",
    "mbarrier.try_wait",
    "setmaxnreg",
    "stmatrix",
)
_H100 = Target("sm_90a", (9, 0), "wgmma", 232_448, 0, 132, (*_SINCE_HOPPER, "cluster"))
_B200 = Target("sm_100a", (10, 0), "tcgen05", 232_448, 512, 148, (*_H100.instructions, "f32x2"))
_B300 = replace(
    _B200,
    name="sm_103a",
    capability=(10, 3),
    instructions=(*_B200.instructions, "tcgen05.ld.red"),
    exponentials_a_cycle=32,
    llvm_chip=_B200.name,  # MLIR 22 refuses tcgen05 for sm_103a
)
_RTX_5090 = Target("sm_120a", (12, 0), "mma_sync", LEAST_SMEM_BYTES, 0, 170, _SINCE_HOPPER)
_A100 = Target("sm_80", (8, 0), "mma_sync", 166_912, 0, 108)
# Of those with one capability, a GPU gets the first.
TARGETS = {
    target.name: target
    for target in (_B200, _B300, _RTX_5090, _H100, _A100, _H100.standing_in_for(_RTX_5090))
}
DEFAULT_TARGET = "sm_100a"


def find_target(name: str) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ArgumentError(f"target is {shown(name)}; use one of {', '.join(TARGETS)}")
    return TARGETS[name]
