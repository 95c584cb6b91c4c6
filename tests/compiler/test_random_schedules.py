"""Seeded draws of a legal schedule, with a shape and a mask."""

import pytest

from attnc.commands.verify.scenario import Scenario, placed
from attnc.commands.verify.variants import MASKS

from ..support.inputs import awkward_length, fitted
from .baselines import BLACKWELL, CACHE, HOPPER, IN_ORDER, MATH, Ring, compile_with, with_role


def hopper(random):
    warpgroups, pipelined = random.randint(1, 2), random.random() < 0.7
    return with_role(HOPPER, "math", warps=4 * warpgroups, steps=MATH if pipelined else IN_ORDER).replace(
        query_rows=64 * warpgroups,
        key_rows=random.choice((32, 64, 96, 128)),
        lagging=HOPPER.lagging if pipelined else (),
        take_turns=pipelined and random.random() < 0.5,
        rings=(),
    )


def blackwell(random):
    slots, space = random.randint(1, 2), random.choice(("smem", "tmem"))
    # With one slot, the next scores cannot wait for the weights that lie over them to be used.
    aliased = space == "tmem" and slots == 2 and random.random() < 0.5
    return BLACKWELL.replace(
        key_rows=random.choice((64, 128)),
        lagging=random.choice((BLACKWELL.lagging, ())),
        rings=(Ring(("scores",), slots, space="tmem"), Ring(("narrow",), slots, space=space)),
        aliases=(("narrow", "scores"),) if aliased else (),
        polynomial_share=random.choice((0.0, 0.125, 0.5)),
    )


def draw_schedule(random, target):
    schedule, ctas = {"sm_90a": hopper, "sm_100a": blackwell}[target](random), random.choice((1, 1, 2))
    shared = random.random() < 0.5
    cache = Ring(CACHE, random.randint(2, 3) if shared else random.randint(1, 2), shared)
    threshold = random.choice((0.0, 4.0, 8.0))
    return schedule.replace(
        ctas=ctas,
        rings=(*schedule.rings, cache, Ring(("load.q",), 1)),
        split_keys=random.random() < 0.3,
        packed_heads=random.choice((1, 2, 4)),
        rescale_threshold=threshold,
        guess_maximum=threshold > 0 and random.random() < 0.5,
        last_keys_first=random.random() < 0.5,
        box_rows=random.choice((None, 8, 16)),
        tile_order=random.choice(("heavy_first", "by_head")),
        work_queue=random.choice(("static", "dynamic")),
        guess_headroom=random.choice((0.0, 40.0)),
        idle_warpgroups=random.random() < 0.5,
    )


@pytest.mark.sample(2)
@pytest.mark.parametrize("draw", range(8))
def test_a_legal_schedule_gives_the_right_result(backend, random_for, draw):
    random = random_for(f"{draw} {backend.target}")
    schedule, depth = draw_schedule(random, backend.target), random.choice((40, 64, 96, 128))
    q_lens, kv_lens = ([awkward_length(random, most) for _ in range(2)] for most in (200, 400))
    if schedule.split_keys:  # combining takes a CTA for each row, which is slow to simulate
        q_lens = [1 + length % 40 for length in q_lens]
    scenario = Scenario(q_lens, kv_lens, heads=4, depth=depth, mask=random.choice([None, *MASKS]), seed=draw)
    print(schedule, scenario)
    arguments = fitted(scenario)
    mask = placed(arguments, backend.put).get("mask")
    kernel = compile_with(schedule, backend.target, depth, heads=4, mask=mask)
    backend.check({**arguments, "num_splits": 3 if schedule.split_keys else None}, kernel=kernel)
