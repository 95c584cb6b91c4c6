"""Schedules that the tests vary. They are written out, so that tuning the defaults moves none."""

from dataclasses import replace

import attnc
from attnc import Schedule

Role, Ring = Schedule.Role, Schedule.Ring
SOFTMAX = ("weights", "sum", "narrow", "totals")
LOADS = ("plan", "load.q", "load.k", "load.v")
MATH = ("scores", "rescale", "accumulate", *SOFTMAX, "finish")
IN_ORDER = ("scores", "weights", "sum", "narrow", "rescale", "accumulate", "totals", "finish")
CACHE = ("load.k", "load.v")

HOPPER = Schedule(
    query_rows=128,
    key_rows=64,
    roles=(Role("math", 8, MATH, 232), Role("load", 1, LOADS, 40)),
    lagging=("load.v", "rescale", "accumulate"),
    rings=(Ring(CACHE, 2),),
    work_queue="static",
)
BLACKWELL = Schedule(
    query_rows=128,
    key_rows=64,
    roles=(
        Role("softmax", 4, SOFTMAX),
        Role("correction", 4, ("rescale", "finish")),
        Role("mma", 1, ("scores", "accumulate")),
        Role("load", 1, LOADS),
    ),
    lagging=("load.v", "accumulate"),
    rings=(Ring(CACHE, 2), Ring(("scores",), 2, space="tmem"), Ring(("narrow",), 2, space="tmem")),
    work_queue="static",
)
# Runs on every target.
GENERIC = Schedule(
    query_rows=16,
    key_rows=32,
    mma="mma_sync",
    roles=(Role("math", 1, IN_ORDER), Role("load", 1, LOADS[1:]), Role("plan", 1, ("plan",))),
    rings=(Ring(CACHE, 2),),
)


def with_role(schedule, role_name, **fields):
    assert role_name in [role.name for role in schedule.roles]
    roles = (replace(role, **fields) if role.name == role_name else role for role in schedule.roles)
    return schedule.replace(roles=tuple(roles))


def with_ring(schedule, step, **fields):
    assert any(step in ring.steps for ring in schedule.rings)
    rings = (replace(ring, **fields) if step in ring.steps else ring for ring in schedule.rings)
    return schedule.replace(rings=tuple(rings))


HOLDING = with_role(BLACKWELL, "softmax", steps=("hold", *SOFTMAX))
HALVED = with_ring(HOLDING, "narrow", space="smem").replace(query_rows=64, ctas=2, halve_depth=True)


def compile_with(schedule, target, depth=64, heads=2, **fields):
    spec = attnc.Attention(q_heads=heads, kv_heads=1, head_dim=depth, **fields)
    return attnc.compile(spec, target, schedule)
