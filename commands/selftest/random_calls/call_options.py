"""What differs between the calls of one spec."""

from __future__ import annotations

from collections.abc import Iterator
from random import Random
from typing import TYPE_CHECKING

import numpy as np

from attnc import merge
from attnc.kernels.formats import KV_FORMATS
from attnc.kernels.latent import find_format

from ...verify.arithmetic import arithmetic_for
from ...verify.arrays import NUMPY
from ...verify.latent_scenario import NAN_BYTE
from ...verify.scenario import first_sequence
from ...verify.variants import INDEX_BY_POSITION
from .lengths import Lengths, draw_lengths
from .options import Draw, call_option, pick, sometimes
from .views import VIEWS, viewed

if TYPE_CHECKING:
    from .call import Call

Offset = int | list[int] | None
GUARD_VALUE, GUARD_BYTES = 72.0, 4096
INDICES = (
    "cu_seqlens_q",
    "cu_seqlens_k",
    "q_lens",
    "kv_lens",
    "cache_lens",
    "page_table",
    "key_blocks",
    "indices",
)
BY_TOKEN = ("q", "k", "v", "k_block_scale", "v_block_scale")

# The scenario.


@call_option
def seed(draw: Draw, random: Random) -> int:
    return random.getrandbits(30)


@call_option
def large(draw: Draw, random: Random) -> bool:
    """Too large for the simulator to be quick."""
    return random.random() < 0.5


@call_option
def lengths(draw: Draw, random: Random) -> Lengths:
    return draw_lengths(draw, random)


@call_option
def listed(draw: Draw, random: Random) -> int | None:
    """Entries in each list."""
    if not (draw.block_size or draw.indices):
        return None
    most = max(3, (3000 if draw.large else 300) // (draw.block_size[1] if draw.block_size else 1))
    return random.choice((most, random.randint(1, most)))


@call_option
def index_lens(draw: Draw, random: Random) -> bool:
    return bool(draw.indices) and random.random() < 0.4


@call_option
def spread(draw: Draw, random: Random) -> str:
    return pick(random, {"normal": 2, "sharp": 1, "drifting": 1})


@call_option
def fp8_scales(draw: Draw, random: Random) -> str | None:
    return sometimes(random, bool(draw.kv_format) or draw.kv_dtype == "e4m3", "tensor", "head", "sequence")


def _has_opaque_pages(draw: Draw) -> bool:
    return bool(draw.kv_format) and KV_FORMATS[draw.kv_format].holds_scales


@call_option
def dropout_p(draw: Draw, random: Random) -> float | None:
    return sometimes(random, 0.9 * draw.dropout, 0.1, 0.5, random.random())


def _index_by_position(draw: Draw) -> bool:
    return not INDEX_BY_POSITION.isdisjoint((draw.mask, draw.score))


@call_option
def kv_offset(draw: Draw, random: Random) -> Offset:
    far = random.choice((0, 0, 0 if _index_by_position(draw) else 2**30))
    each = [far + random.randrange(200) for _ in draw.lengths[0]]
    return random.choice((each, each[0])) if random.random() < 0.25 else None


@call_option
def q_offset(draw: Draw, random: Random) -> Offset:
    """Near the keys, or a mask would hide them all."""
    starts = np.broadcast_to(draw.kv_offset or 0, len(draw.lengths[0])).tolist()
    if starts[0] < 2**30 and random.random() < 0.7:
        return None
    each = [
        start + random.choice((0, kv - q, random.randint(-q, kv)))
        for start, q, kv in zip(starts, *draw.lengths)
    ]
    each = [max(offset, 0) for offset in each] if _index_by_position(draw) else each
    return random.choice((each, each[0]))


# Other problems than a scenario makes.


@call_option
def scale(draw: Draw, random: Random) -> float | None:
    if draw.positive_scale:
        factor = sometimes(random, 0.4, random.uniform(0.2, 1.5))
    else:
        factor = random.choice((0.0, -1.0, -random.uniform(0.2, 1.5)))
    return None if factor is None else factor * draw.depth**-0.5


@scale.alters
def _set_scale(call: Call, value: float) -> None:
    call.problem["scale"] = value


@call_option
def other_sinks(draw: Draw, random: Random) -> tuple[int, str] | None:
    """How far they move, and their type."""
    return sometimes(
        random, 0.4 * draw.sinks, (random.choice((-90, 0, 5, 90)), random.choice(("bf16", "f64")))
    )


@other_sinks.alters
def _change_sinks(call: Call, value: tuple[int, str]) -> None:
    sinks = call.problem["sinks"].copy()
    sinks[1::2] += value[0]
    call.problem["sinks"] = NUMPY.cast(sinks, value[1])


@call_option
def shared_prefix(draw: Draw, random: Random) -> bool:
    return bool(draw.page_size) and not draw.listed and random.random() < 0.15


@shared_prefix.alters
def _share_pages(call: Call, value: bool) -> None:
    table, full = call.problem["page_table"], call.problem["kv_lens"] // call.draw.page_size
    for pages, count in zip(table, np.minimum(full, full[0])):
        pages[:count] = table[0, :count]


@call_option
def broadcast(draw: Draw, random: Random) -> str | None:
    has_batch_axis = not (draw.page_size or draw.ragged_keys) and len(set(draw.lengths[1])) == 1
    return sometimes(
        random,
        0.12 * (not draw.cache and not draw.listed and draw.kv_dtype != "u8"),
        "heads",
        "batch" if has_batch_axis else "heads",
    )


@broadcast.alters
def _broadcast_keys(call: Call, axis: str) -> None:
    for name in "kv":
        array = call.problem[name]
        call.problem[name] = np.broadcast_to(array[:1] if axis == "batch" else array[..., :1, :], array.shape)


@call_option
def q_scale_by_head(draw: Draw, random: Random) -> bool:
    return draw.cache == "fp8_native" and random.random() < 0.5


@q_scale_by_head.alters
def _vary_q_scale(call: Call, value: bool) -> None:
    call.problem["q_scale"] *= np.linspace(0.5, 1.2, call.draw.heads, dtype=np.float32)


@call_option
def default_v_scale(draw: Draw, random: Random) -> bool:
    """Unscaled, values reach 448, and a program's exponential of them would overflow FP16."""
    return draw.kv_dtype == "e4m3" and random.random() < 0.1 and draw.program != "exponential values"


@default_v_scale.alters
def _drop_v_scale(call: Call, value: bool) -> None:
    del call.problem["v_scale"]


# Other ways to state the same problem.


@call_option
def lengths_as(draw: Draw, random: Random) -> str | None:
    return sometimes(random, 0.5 * (not draw.cache), "all given", "cache_lens", "fewest given")


@lengths_as.applies
def _restate_lengths(call: Call, way: str) -> None:
    draw, arguments = call.draw, call.arguments
    q_lens, kv_lens = (np.array(each, np.int32) for each in draw.lengths)
    if way == "all given":
        arguments |= {} if draw.ragged else {"q_lens": q_lens}
        arguments |= {} if draw.ragged_keys else {"kv_lens": kv_lens}
    elif way == "cache_lens" and not draw.ragged_keys and (kv_lens >= q_lens).all():
        arguments.pop("kv_lens", None)
        arguments["cache_lens"] = kv_lens - q_lens
    elif way == "fewest given" and draw.ragged and draw.ragged_keys and (kv_lens == q_lens).all():
        del arguments["cu_seqlens_k"]


@call_option
def wide_indices(draw: Draw, random: Random) -> bool:
    return random.random() < 0.25


@wide_indices.applies
def _widen_indices(call: Call, value: bool) -> None:
    for name in (*INDICES, "q_offset", "kv_offset"):
        if isinstance(call.arguments.get(name), np.ndarray):
            call.arguments[name] = call.arguments[name].astype(np.int64)


@call_option
def scales_as(draw: Draw, random: Random) -> str | None:
    """How a single scale is given."""
    has_one = draw.fp8_scales == "tensor" or (draw.cache and find_format(draw.cache).has_one_scale)
    return sometimes(random, bool(has_one), "number", "array")


@scales_as.applies
def _restate_scales(call: Call, way: str) -> None:
    for name in ("q_scale", "k_scale", "v_scale", "kv_scale", "out_scale"):
        if name in call.arguments and np.ndim(scale := call.arguments[name]) == 0:
            call.arguments[name] = float(scale) if way == "number" else np.array([scale], np.float32)


@call_option
def cache_as(draw: Draw, random: Random) -> str | None:
    is_known_by_size = draw.cache and find_format(draw.cache).width not in (288, 528)
    return sometimes(
        random, 0.5 * bool(draw.cache), "unnamed" if is_known_by_size else "one head", "one head"
    )


@cache_as.applies
def _restate_cache(call: Call, way: str) -> None:
    if way == "unnamed":
        del call.arguments["cache"]
    else:
        call.arguments["kv_cache"] = call.arguments["kv_cache"][:, :, None]


@call_option
def views(draw: Draw, random: Random) -> dict[str, str] | None:
    names = ("q", "kv_cache", "kv_scale") if draw.cache else "" if draw.broadcast else BY_TOKEN
    names = (
        "q" if _has_opaque_pages(draw) or (draw.cache and find_format(draw.cache).scales_end_page) else names
    )
    chosen = {name: random.choice(list(VIEWS)) for name in names if random.random() < 0.6}
    return sometimes(random, 0.4, chosen or None)


@views.applies
def _make_views(call: Call, ways: dict[str, str]) -> None:
    for name, way in ways.items():
        if np.ndim(call.arguments.get(name, 0)) >= 3:
            call.arguments[name] = viewed(call.arguments[name], way)


# How the call runs, and what it returns.


@call_option
def num_splits(draw: Draw, random: Random) -> int | None:
    if draw.splitting == "always":
        return random.choice((2, 2, 3, 4, 5, 7, random.randint(2, 40) if draw.large else 3))
    return 1 if draw.splitting == "never" else None


@num_splits.applies
def _set_splits(call: Call, count: int) -> None:
    call.arguments["num_splits"] = count


@call_option
def spare_queries(draw: Draw, random: Random) -> int | None:
    """By how much the call's `max_q_len` is more than it need be."""
    return sometimes(random, 0.3, 0, 0, 1, 1000)


@spare_queries.applies
def _bound_queries(call: Call, spare: int) -> None:
    q = call.problem["q"]
    call.arguments["max_q_len"] = max(1, *call.draw.lengths[0], q.shape[1] if q.ndim == 4 else 0) + spare


@call_option
def return_lse(draw: Draw, random: Random) -> bool:
    return random.random() < 0.8


@return_lse.applies
def _ask_for_lse(call: Call, value: bool) -> None:
    call.arguments["return_lse"] = True


@call_option
def return_partials(draw: Draw, random: Random) -> str | None:
    """How `merge` is given them."""
    splits = draw.splitting == "always" and draw.batch_invariant != "tokens"
    return sometimes(random, 0.45 * splits, "stacked", "listed")


@return_partials.applies
def _merge_partials(call: Call, way: str) -> Iterator[None]:
    call.arguments["return_partials"] = True
    yield
    partials, out = call.result.partials, call.result.out
    if tuple(partials.out.shape) != (call.draw.num_splits, *out.shape):
        call.problems.append(f"partials.out has the shape {list(partials.out.shape)}")
        return
    with np.errstate(divide="ignore", invalid="ignore"):
        outs, lses = partials.out, partials.max + arithmetic_for(out).module.log(partials.sum)
    if way == "listed":
        outs, lses = list(outs), list(lses)
    is_narrow, sinks = call.out_dtype == "e4m3", call.placed(call.problem.get("sinks"))
    with call.site.running(call.draw.seed):
        merged, lse = merge(
            outs, lses, sinks, out_dtype="f32" if is_narrow else out.dtype, target=call.target
        )
    merged = call.arrays.cast(merged.clip(-448, 448), "e4m3") if is_narrow else merged
    call.judge(merged, lse, what="after a merge of the partials, ", has_padding=False)


@call_option
def out(draw: Draw, random: Random) -> str | None:
    return sometimes(random, 0.6, "contiguous", *VIEWS)


@out.applies
def _write_between_guards(call: Call, way: str) -> Iterator[None]:
    shape, view = VIEWS[way](call.out_shape)
    on_host = NUMPY.full(shape, GUARD_VALUE, call.out_dtype)
    view(on_host)[...] = np.nan
    memory = call.placed(on_host)
    call.arguments["out"] = view(memory)
    yield
    after = call.arrays.get(memory).copy()
    call.expect_same_bits(view(after), call.result.out, "`out` does not hold the result")
    view(after)[...] = GUARD_VALUE
    if (after != GUARD_VALUE).any():
        call.problems.append("the call wrote outside `out`")


@call_option
def stream(draw: Draw, random: Random) -> bool:
    return random.random() < 0.15


@stream.applies
def _use_another_stream(call: Call, value: bool) -> None:
    call.arguments["stream"] = call.site.new_stream()


@call_option
def workspace(draw: Draw, random: Random) -> bool:
    return draw.compiled and random.random() < 0.5


@workspace.applies
def _give_a_dirty_workspace(call: Call, value: bool) -> Iterator[None]:
    size = call.workspace_bytes()
    memory = call.arrays.full((size + GUARD_BYTES,), NAN_BYTE, "u8")
    call.arguments["workspace"] = memory[:size]
    yield
    if (call.arrays.get(memory[size:]) != NAN_BYTE).any():
        call.problems.append(f"the call wrote past the {size} bytes of its workspace")


@call_option
def repeated(draw: Draw, random: Random) -> bool:
    """A race seldom goes the same way twice, and this looks at the rows that the reference skips."""
    return random.random() < (0.7 if draw.large else 0.1)


@repeated.applies
def _call_again(call: Call, value: bool) -> Iterator[None]:
    yield
    first = call.arrays.get(call.result.out).copy()
    call.expect_same_bits(first, call.run(call.arguments).out, "two equal calls gave different bits")


@call_option
def kept_map(draw: Draw, random: Random) -> bool:
    return bool(draw.mask) and not draw.cache and random.random() < 0.3


@kept_map.applies
def _give_an_earlier_calls_map(call: Call, value: bool) -> None:
    call.arguments["tile_map"] = call.run(call.problem | {"return_tile_map": True}).tile_map


@call_option
def alone(draw: Draw, random: Random) -> bool:
    return bool(draw.batch_invariant) and not draw.indices and len(draw.lengths[0]) > 1


@alone.applies
def _call_for_one_sequence(call: Call, value: bool) -> Iterator[None]:
    yield
    same = {
        name: call.arguments[name] for name in ("num_splits", "return_partials") if name in call.arguments
    }
    by_itself = call.run(first_sequence(call.problem) | same).out
    among_others = call.result.out[: len(by_itself)]
    call.expect_same_bits(among_others, by_itself, "a sequence's bits depend on the rest of the batch")
