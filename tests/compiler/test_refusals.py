"""A schedule that cannot work is refused with the numbers and a remedy."""

import re

import pytest

import attnc
from attnc.compiler.targets import TARGETS

from .baselines import BLACKWELL, CACHE, HOPPER, IN_ORDER, Ring, Role, compile_with, with_ring, with_role


def refusal(schedule, target, **fields):
    with pytest.raises(attnc.Error) as raised:
        compile_with(schedule, target, **fields)
    assert "\n  help: " in str(raised.value)
    return str(raised.value)


def numbers(pattern, message):
    found = re.search(pattern, message)
    assert found, message
    return tuple(map(int, found.groups()))


def test_shared_memory_overflow_names_a_depth_that_fits():
    message = refusal(with_ring(HOPPER, "load.k", depth=16, shared=True), "sm_90a", depth=128)
    needed, available = numbers(r"SMEM needs (\d+) bytes; sm_90a has (\d+)", message)
    slot_bytes = HOPPER.key_rows * 128 * 2
    assert needed > 16 * slot_bytes > available == TARGETS["sm_90a"].smem_bytes
    assert re.search(rf"live together: .*load\.k.* \(16 x {slot_bytes}\).*load\.q", message)
    (slots,) = numbers(r"help: .*load\.k.* with (\d+) slots would fit", message)
    fitting = compile_with(with_ring(HOPPER, "load.k", depth=slots, shared=True), "sm_90a", depth=128)
    assert available - slot_bytes < fitting.report.smem_bytes <= available


def test_tensor_memory_overflow():
    message = refusal(with_ring(BLACKWELL, "scores", depth=4).replace(key_rows=128), "sm_100a")
    needed, available = numbers(r"TMEM needs (\d+) columns; sm_100a has (\d+)", message)
    live = re.findall(r"\((\d+) x (\d+)\)", message)
    assert "scores.0 (4 x 128)" in message and "narrow.0 (2 x 64)" in message
    assert needed == sum(int(slots) * int(columns) for slots, columns in live) > available == 512
    assert f"help: free {needed - available} columns" in message


def test_register_budgets_past_the_register_file():
    message = refusal(with_role(HOPPER, "math", registers=256), "sm_90a")
    needed, available = numbers(r"the roles need (\d+) registers; .* launched with (\d+)", message)
    assert needed == 128 * (2 * 256 + 40) > 65536 >= available
    assert "math (8 warps x 256)" in message


def test_tiles_past_a_roles_register_budget():
    message = refusal(with_role(HOPPER, "math", registers=64), "sm_90a", depth=128)
    needed, available = numbers(r"math needs at least (\d+) registers a thread; it has (\d+)", message)
    # A warpgroup holds 64 rows: of 128 output columns, and of 64 scores.
    assert re.search(r"live together: .*accumulate.0 \(64\).*scores.0 \(32\)", message)
    assert needed > 64 + 32 > available == 64


def test_a_deadlock_says_who_waits_for_what():
    # V is loaded a tile ahead of its use, so its second tile blocks the K that the first one's use follows.
    schedule = HOPPER.replace(lagging=("rescale", "accumulate"), rings=(Ring(CACHE, 1),))
    message = refusal(with_role(schedule, "load", steps=("plan", "load.q", "load.v", "load.k")), "sm_90a")
    assert "the schedule deadlocks" in message
    assert "math waits for a full slot of load.k" in message
    assert "load waits for a free slot of load.v" in message


MISORDERED = ("weights", "scores", *IN_ORDER[2:])
REFUSED = {
    "the step weights.0 runs before scores.0": with_role(HOPPER, "math", steps=MISORDERED).replace(
        lagging=()
    ),
    "no role runs the step 'finish.0'": with_role(HOPPER, "math", steps=HOPPER.roles[0].steps[:-1]),
    "in the shared ring .* puts load.v.0 where math expects load.k.0": with_ring(
        HOPPER, "load.k", depth=4, shared=True
    ).replace(lagging=("rescale", "accumulate")),
    "load.k.0 cannot be in tensor memory": with_ring(HOPPER, "load.k", space="tmem"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_steps_that_do_not_fit_together(cause):
    assert re.search(cause, refusal(REFUSED[cause], "sm_90a"))


def test_an_alias_of_tiles_that_are_live_together():
    rings = (Ring(CACHE, 2), Ring(("scores", "narrow"), 1, space="tmem"))
    message = refusal(BLACKWELL.replace(rings=rings, aliases=(("narrow", "scores"),)), "sm_100a")
    assert "narrow.0 cannot lie over scores.0: they are live together" in message


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("query_rows", 100),
        ("query_rows", 128.0),
        ("key_rows", 0),
        ("roles", ["math"]),
        ("row_tiles", 5),
        ("key_tiles", True),
        ("column_tiles", -1),
        ("load_columns", 32),
        ("ctas", 3),
        ("split_keys", "yes"),
        ("split_tiles", 0),
        ("share_gap", -1),
        ("evict_first_mib", -1),
        ("fp8_mma", "e4m3"),
        ("mma", "wmma"),
        ("copies", "ldg"),
        ("packed_heads", 3),
        ("lagging", "accumulate"),
        ("rings", (("load.k", 2),)),
        ("aliases", (("narrow",),)),
        ("take_turns", None),
        ("rescale_threshold", 16),
        ("polynomial_share", float("nan")),
        ("tile_order", "random"),
        ("work_queue", "stolen"),
    ],
)
def test_a_bad_field_is_named_with_its_value_and_a_remedy(field, value):
    with pytest.raises(attnc.Error, match=re.escape(f"{field} is {value!r}; use ")):
        HOPPER.replace(**{field: value})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: HOPPER.replace(stages=2), "no field 'stages'; it has query_rows"),
        (lambda: HOPPER.replace(ctas=2, work_queue="none"), '"dynamic" or "static" with two CTAs'),
        (lambda: with_role(HOPPER, "load", name="math"), "the role 'math' twice"),
        (lambda: with_role(HOPPER, "load", steps=("scores",)), "the step 'scores' twice"),
        (lambda: with_role(HOPPER, "math", warps=32), "total of warps is 33"),
        (lambda: HOPPER.replace(lagging=("laod.k",)), "'laod.k', which is no step"),
        (lambda: Ring(("laod.k",), 2), "'laod.k', which is no step"),
        (lambda: Role("math", 0, ()), "warps of math is 0"),
        (lambda: Role("math", 4, (), 100), "registers of math is 100; use a multiple of 8"),
        (lambda: Ring(CACHE, 0), "ring depth .* is 0"),
        (lambda: Ring(CACHE, 2, space="l2"), "ring space is 'l2'"),
        (lambda: compile_with(HOPPER, "sm_80"), "use 'cp_async' on sm_80"),
    ],
)
def test_fields_that_are_wrong_together(make, message):
    with pytest.raises(attnc.Error, match=message):
        make()
