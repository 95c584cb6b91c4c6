"""Every field of a schedule changes the code, and none changes the result."""

import dataclasses
import re
from functools import cache
from typing import NamedTuple

import pytest

import attnc
from attnc import Schedule
from attnc.commands.verify.scenario import expected_for

from ..support.inputs import dense
from .baselines import (
    BLACKWELL,
    CACHE,
    GENERIC,
    HALVED,
    HOLDING,
    HOPPER,
    IN_ORDER,
    Ring,
    Role,
    compile_with,
    with_ring,
    with_role,
)


class Pair(NamedTuple):
    target: str
    first: Schedule
    second: Schedule
    depth: int = 64
    dtype: str = "bf16"
    ragged: bool = False


def on_hopper(base=HOPPER, depth=64, **fields):
    return Pair("sm_90a", base, base.replace(**fields), depth)


def on_blackwell(base=BLACKWELL, depth=64, **fields):
    return Pair("sm_100a", base, base.replace(**fields), depth)


ONE_WARPGROUP = with_role(HOPPER, "math", warps=4)
UNPIPELINED = with_role(HOPPER, "math", steps=IN_ORDER).replace(lagging=())
SUM_LAST = with_role(BLACKWELL, "softmax", steps=("weights", "narrow", "sum", "totals"))
WARP_PER_KEY_TILE = (
    *(Role(f"math{i}", 1, tuple(f"{step}.{i}" for step in IN_ORDER)) for i in range(2)),
    *GENERIC.roles[1:],
)
FP8 = with_ring(BLACKWELL, "narrow", space="smem").replace(fp8_mma=True)
WIDENED = FP8.replace(
    fp8_mma=False,
    roles=(*FP8.roles[:2], Role("widen", 4, ("widen.q", "widen.k", "widen.v")), *FP8.roles[2:]),
    lagging=(*FP8.lagging, "widen.v"),
    rings=(*FP8.rings[1:], Ring((*CACHE, "widen.k", "widen.v", "load.q", "widen.q"), 1)),
)
TWO_ROLES = GENERIC.replace(
    roles=(
        Role("scores", 1, IN_ORDER[:4] + IN_ORDER[6:7]),
        Role("output", 1, IN_ORDER[4:6] + IN_ORDER[7:]),
        *GENERIC.roles[1:],
    )
)
IN_SMEM = with_ring(BLACKWELL, "narrow", space="smem")
PAIRS = {
    "query_rows": on_hopper(ONE_WARPGROUP, query_rows=64),
    "key_rows": on_blackwell(key_rows=128),
    "roles": Pair(
        "sm_90a",
        HOPPER,
        HOPPER.replace(
            roles=(HOPPER.roles[0], Role("load", 1, ("load.q", *CACHE), 40), Role("plan", 1, ("plan",), 40))
        ),
    ),
    "row_tiles": on_hopper(ONE_WARPGROUP.replace(query_rows=64), row_tiles=2),
    "key_tiles": on_hopper(GENERIC, key_tiles=2, roles=WARP_PER_KEY_TILE),
    "column_tiles": on_blackwell(depth=128, column_tiles=2),
    "load_columns": on_blackwell(BLACKWELL.replace(column_tiles=2), depth=128, load_columns=64),
    "ctas": on_hopper(ctas=2),
    "split_keys": on_blackwell(split_keys=True),
    "split_tiles": on_blackwell(BLACKWELL.replace(split_keys=True), split_tiles=2),
    "share_gap": on_blackwell(BLACKWELL.replace(split_keys=True), share_gap=1),
    "cluster_splits": on_blackwell(BLACKWELL.replace(work_queue="none"), cluster_splits=2),
    "ctas_per_sm": on_hopper(GENERIC, ctas_per_sm=3),
    "prefetch_indices": on_hopper(prefetch_indices=True)._replace(ragged=True),
    "idle_warpgroups": on_hopper(HOPPER.replace(take_turns=True), idle_warpgroups=True),
    "fp8_mma": Pair("sm_100a", WIDENED, FP8, depth=128, dtype="e4m3"),
    "mma": on_hopper(UNPIPELINED, mma="mma_sync"),
    "swap_operands": on_hopper(TWO_ROLES, swap_operands=True),
    "copies": on_hopper(GENERIC, copies="cp_async"),
    "box_rows": on_hopper(depth=128, box_rows=16),
    "evict_first_mib": on_hopper(evict_first_mib=1),
    "packed_heads": on_blackwell(packed_heads=2),
    "lagging": on_blackwell(lagging=()),
    "rings": on_hopper(rings=(*HOPPER.rings, Ring(("load.q",), 3))),
    "aliases": on_blackwell(aliases=(("narrow", "scores"),)),
    "late_fences": Pair("sm_100a", IN_SMEM, IN_SMEM.replace(late_fences=True)),
    "take_turns": on_hopper(take_turns=True),
    "rescale_threshold": on_blackwell(rescale_threshold=8.0),
    "guess_maximum": on_hopper(HOPPER.replace(rescale_threshold=8.0), guess_maximum=True),
    "guess_headroom": on_hopper(
        HOPPER.replace(rescale_threshold=8.0, guess_maximum=True), guess_headroom=40.0
    ),
    "last_keys_first": on_blackwell(last_keys_first=True),
    "polynomial_share": on_blackwell(polynomial_share=0.25),
    "two_queues": on_hopper(HOPPER.replace(work_queue="dynamic"), two_queues=True)._replace(ragged=True),
    "tile_order": on_hopper(tile_order="by_head"),
    "work_queue": on_hopper(work_queue="dynamic"),
    "held_columns": on_blackwell(HOLDING, depth=128, held_columns=64),
    "halve_depth": on_blackwell(HALVED, depth=128, halve_depth=False),
    "Role.warps": Pair("sm_90a", HOPPER, ONE_WARPGROUP),
    "Role.steps": Pair("sm_100a", BLACKWELL, SUM_LAST),
    "Role.registers": Pair("sm_90a", HOPPER, with_role(HOPPER, "math", registers=200)),
    "Ring.steps": Pair(
        "sm_90a", *(with_ring(HOPPER, "load.k", steps=steps, depth=3) for steps in (CACHE, CACHE[:1]))
    ),
    "Ring.depth": Pair("sm_90a", HOPPER, with_ring(HOPPER, "load.k", depth=3)),
    "Ring.shared": Pair("sm_100a", BLACKWELL, with_ring(BLACKWELL, "load.k", shared=True)),
    "Ring.space": Pair("sm_100a", BLACKWELL, IN_SMEM),
}
CENTRAL = {"take_turns", "aliases", "Ring.space", "Ring.depth"}


def marks(field, *others):
    return (*others, *(() if field in CENTRAL else (pytest.mark.slow,)))


# The GPU runs the pairs that are for its own target.
CASES = [
    *(pytest.param(pair.target, field, marks=marks(field)) for field, pair in PAIRS.items()),
    *(pytest.param("gpu", field, marks=pytest.mark.gpu) for field in PAIRS),
]


@cache
def kernel_for(schedule, target, depth=64, dtype="bf16", ragged=False):
    return compile_with(schedule, target, depth, dtype=dtype, ragged=ragged, mask=attnc.masks.causal())


def instructions(kernel):
    return re.sub(r"//.*|\.(loc|file)\s.*", "", kernel.ptx).split()


def values_of(schedule, field):
    owner, _, name = field.rpartition(".")
    parts = {"": [schedule], "Role": schedule.roles, "Ring": schedule.rings}[owner]
    return [getattr(part, name) for part in parts]


def test_every_field_has_a_pair_that_differs_in_it():
    prefixes = {Schedule: "", Role: "Role.", Ring: "Ring."}
    fields = {prefix + field.name for kind, prefix in prefixes.items() for field in dataclasses.fields(kind)}
    assert fields == {*PAIRS, "Role.name"}
    for field, pair in PAIRS.items():
        assert values_of(pair.first, field) != values_of(pair.second, field)


@pytest.mark.parametrize(("backend", "field"), CASES, indirect=["backend"])
def test_two_values_give_different_code_and_right_results(backend, field):
    target, *schedules, depth, dtype, ragged = PAIRS[field]
    if backend.target != target:
        pytest.skip(f"this pair is for {target}")
    first, second = (kernel_for(schedule, target, depth, dtype, ragged) for schedule in schedules)
    assert instructions(first) != instructions(second)
    # Combining splits takes a CTA for each row, which is slow to simulate.
    q_len = 20 if schedules[1].split_keys else 150
    arguments = dense(q_len, 270, depth=depth, dtype=dtype, mask="causal", ragged=ragged)
    for kernel, schedule in zip((first, second), schedules):
        expected = expected_for(arguments, fp8_mmas=schedule.fp8_mma)
        splits = 2 if schedule.split_keys or schedule.cluster_splits > 1 else None
        backend.check({**arguments, "num_splits": splits}, expected, kernel)


@pytest.mark.slow
def test_a_roles_name_is_only_a_label():
    renamed = kernel_for(with_role(HOPPER, "math", name="compute"), "sm_90a")
    assert renamed.report.roles == {"compute": 8, "load": 1}
    assert instructions(renamed) == instructions(kernel_for(HOPPER, "sm_90a"))
