"""The backward pass of a drawn call."""

from __future__ import annotations

from collections.abc import Iterator
from random import Random
from typing import TYPE_CHECKING

import numpy as np

from ...verify.accuracy import PROVE_NOTHING
from ...verify.gradient_accuracy import by_name, judge_gradients
from ...verify.gradients import expected_gradients, learned_tables, random_gradients
from .options import Draw, call_option, sometimes, spec_option
from .views import VIEWS, viewed

if TYPE_CHECKING:
    from .call import Call

CHECKED_SCORES = 1 << 20
MOST_ELEMENTS = 1 << 23  # in one of q, k and v. The reference holds four copies in float64


@spec_option
def backward(draw: Draw, random: Random) -> bool:
    if draw.cache:
        return bool(draw.indices) and draw.cache in ("bf16", "f16")
    is_plain = draw.kv_dtype in ("bf16", "f16", "f32") and not (
        draw.page_size or (draw.block_size and draw.program)
    )
    return is_plain and draw.out_dtype != "e4m3" and random.random() < 0.7


@spec_option
def deterministic(draw: Draw, random: Random) -> bool:
    return draw.backward and random.random() < 0.3


@spec_option
def unwanted(draw: Draw, random: Random) -> list[str] | None:
    """The inputs that get no gradient."""
    names = ("q", "kv_cache", "sinks") if draw.cache else ("q", "k", "v", "sinks")
    return sometimes(random, 0.3 * draw.backward, random.sample(names, random.randint(1, len(names) // 2)))


@call_option
def d_out(draw: Draw, random: Random) -> str | None:
    """How it lies in memory. With None, there is no backward call."""
    q_lens, kv_lens = draw.lengths
    rows = len(q_lens) * max(max(q_lens) * draw.heads, max(kv_lens) * draw.kv_heads)
    fits = draw.backward and rows * max(draw.depth, draw.v_depth) <= MOST_ELEMENTS
    return sometimes(random, 0.7 * fits, *["contiguous"] * len(VIEWS), *VIEWS)


@call_option
def d_lse(draw: Draw, random: Random) -> bool:
    return bool(draw.d_out) and random.random() < 0.4


@d_out.applies
def _differentiate(call: Call, way: str) -> Iterator[None]:
    call.arguments["return_lse"] = True
    yield
    draw, results = call.draw, call.result[:2]
    drawn = random_gradients([call.arrays.get(each) for each in results], call.problem["q"], draw.seed)
    # The reference skips the queries whose gradients are 0.
    share = CHECKED_SCORES / max(draw.heads * int(np.dot(*draw.lengths)), 1)
    skipped = np.random.default_rng(draw.seed).random(drawn[0].shape[:-2]) > share
    drawn[0][skipped] = drawn[1].swapaxes(-1, -2)[skipped] = 0
    by_lse = drawn[1] if draw.d_lse else None
    expected = expected_gradients(call.problem, drawn[:1], by_lse)
    unnamed = () if draw.named_tables else learned_tables(call.problem)
    wanted = [name for name in expected.of if name not in (*(draw.unwanted or ()), *unnamed)]

    def run() -> dict[str, np.ndarray]:
        gradients = call.run_backward(call.placed(viewed(drawn[0], way)), call.placed(by_lse), wanted)
        found = {name: call.arrays.get(gradient) for name, gradient in by_name(gradients).items()}
        if "kv_cache" in found and call.arguments["kv_cache"].ndim > call.problem["kv_cache"].ndim:
            found["kv_cache"] = found["kv_cache"][:, :, 0]
        return found

    problems = judge_gradients(expected, found := run(), wanted).problems
    call.problems += [problem for problem in problems if not problem.startswith(PROVE_NOTHING)]
    for name, again in run().items() if draw.deterministic and draw.repeated else ():
        call.expect_same_bits(found[name], again, f"two deterministic calls gave different bits of d_{name}")
