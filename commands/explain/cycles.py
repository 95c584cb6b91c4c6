"""The cycles that one trip of the key loop needs from each unit of an SM, at published rates.

The units work side by side, so the largest figure is a bound on the trip's time. Only the rate of copies is
our own measurement, and no Blackwell card has checked its figures. docs/explain.md has the rates' sources.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from attnc.compiler import cache
from attnc.compiler.graph import Problem
from attnc.compiler.schedule import Schedule
from attnc.compiler.targets import TARGETS, Target
from attnc.dialects.layout import WARP_LANES, ceil_div
from attnc.errors import ArgumentError

from .loops import EXPONENTIAL
from .mixes import mixes_of
from .sass import Code, Mix, code_of, count, is_one_of
from .stages import Inputs
from .structure import Product, Structure, structure_of

UNITS = {
    "tensor": "tensor cores",
    "sfu": "special functions",
    "issue": "instruction issue",
    "smem": "shared memory",
    "copies": "starting copies",
    "memory": "memory",
}
SCHEDULERS = 4  # each takes every fourth warp, and issues one instruction a cycle
SPECIAL_FUNCTIONS_A_CYCLE = 16
SMEM_BYTES_A_CYCLE = 128
CYCLES_A_COPY = 33  # an H100's TMA starts one in 18 ns, however small. No other card's rate is known


@dataclass(frozen=True)
class Card:
    name: str
    target: str
    sms: int
    mhz: float
    bytes_a_second: float
    flops_a_cycle: int  # of one SM, on 16-bit operands

    @property
    def exponentials_a_cycle(self) -> int:
        return TARGETS[self.target].exponentials_a_cycle


CARDS = (
    Card("H100", "sm_90a", 132, 1830, 3.35e12, 4096),
    Card("H200", "sm_90a", 132, 1830, 4.8e12, 4096),
    Card("B200", "sm_100a", 148, 1860, 7.7e12, 8192),
    Card("B300", "sm_103a", 148, 1860, 7.7e12, 8192),
    Card("RTX 5090", "sm_120a", 170, 2407, 1.792e12, 512),
)


@dataclass(frozen=True)
class Estimate:
    card: Card
    cycles: dict[str, float]  # of one trip, for each of UNITS
    pairs: float  # of a query and a key that one trip serves; rows that are padding do not count
    needed_tensor_cycles: float = 0.0  # for those pairs alone

    @property
    def limit(self) -> str:
        """The unit that needs the most."""
        return max(self.cycles, key=self.cycles.__getitem__)

    @property
    def roofline_share(self) -> float:
        """The least cycles in which any kernel could serve these pairs, over this one's."""
        return max(self.needed_tensor_cycles, self.cycles["memory"]) / self.cycles[self.limit]

    @property
    def per_pair(self) -> float:
        """One SM's cycles for each query-key pair of one head."""
        return self.cycles[self.limit] / self.pairs


def card_for(target: Target) -> Card:
    for card in CARDS:
        if card.target == target.name:
            return card
    targets = ", ".join(dict.fromkeys(card.target for card in CARDS))
    raise ArgumentError(f"there is no cycle model for {target.name}, only for {targets}")


def estimate(
    problem: Problem,
    target: Target,
    schedule: Schedule,
    *,
    q_len: int,
    card: Card | None = None,
    code: Code | None = None,
) -> Estimate:
    """Estimate a schedule on sequences of `q_len` queries. Without `code`, it compiles the entry.

    `q_len` decides how many rows of a tile are padding, and how many work items share each read of memory.
    Where keys are resident, it counts those.
    """
    card, inputs = card or card_for(target), Inputs(problem, target, schedule)
    code, structure = code or code_of(cache.load_or_compile(*inputs).cubin), structure_of(inputs)
    return estimate_from(problem, structure, mixes_of(code, structure.roles), q_len, card)


def estimate_from(
    problem: Problem, structure: Structure, mixes: dict[str, Mix], length: int, card: Card
) -> Estimate:
    """`length` is a sequence's along the resident axis."""

    def on_each_scheduler(cost: Callable[[Mix], float]) -> list[float]:
        totals = [0.0] * SCHEDULERS
        for role in (role for role in structure.roles if role.name in mixes):
            for warp in role.warps:
                totals[warp % SCHEDULERS] += cost(mixes[role.name])
        return totals

    trip, work = structure.trip, structure.work
    group, blocks = problem.q_heads // problem.kv_heads, work.head_blocks / problem.kv_heads
    if problem.resident == "key":  # a streamed head meets one resident head
        group, blocks = 1, 1
    # The SMs that work on one head's streamed tokens. L2 is taken to serve all but the first to read them.
    readers = ceil_div(length, work.tokens) * blocks * work.ctas
    memory_bytes_a_cycle = card.bytes_a_second / (card.mhz * 1e6) / card.sms
    asynchronous_bytes = trip.loaded_bytes + sum(product.smem_bytes for product in trip.products)
    cycles = {
        "tensor": sum(tensor_cycles(product, card) for product in trip.products),
        "sfu": max(on_each_scheduler(lambda mix: special_function_cycles(mix, card))),
        "issue": max(on_each_scheduler(lambda mix: mix.total())),
        "smem": (asynchronous_bytes + sum(on_each_scheduler(smem_bytes))) / SMEM_BYTES_A_CYCLE,
        "copies": trip.copies * CYCLES_A_COPY,
        "memory": trip.keys * work.key_bytes / readers / memory_bytes_a_cycle,
    }
    pairs = trip.keys * length * group / readers
    return Estimate(card, cycles, pairs, cycles["tensor"] * pairs / (trip.rows * trip.keys))


def tensor_cycles(product: Product, card: Card) -> float:
    """FP8 runs at twice the 16-bit rate, and TF32 at half."""
    return (
        2 * product.rows * product.columns * product.depth / (card.flops_a_cycle * 2 / product.element_bytes)
    )


def special_function_cycles(mix: Mix, card: Card) -> float:
    exponentials = count(mix, EXPONENTIAL)
    others = count(mix, "MUFU") - exponentials
    lane_cycles = exponentials / card.exponentials_a_cycle + others / SPECIAL_FUNCTIONS_A_CYCLE
    return lane_cycles * WARP_LANES * SCHEDULERS


def smem_bytes(mix: Mix) -> int:
    """What a warp's loads and stores cost, with no bank conflicts. A narrow one still takes a whole cycle."""
    total = 0
    for opcode, number in mix.items():
        if is_one_of(opcode, "LDS", "STS"):
            total += (
                number * WARP_LANES * (int(bits[1]) // 8 if (bits := re.search(r"\.(64|128)", opcode)) else 4)
            )
        elif is_one_of(opcode, "LDSM", "STSM"):  # of 1, 2 or 4 matrices of 8 rows of 16 bytes
            total += number * 8 * 16 * (int(opcode[-1]) if re.search(r"\.[24]$", opcode) else 1)
    return total
