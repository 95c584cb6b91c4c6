"""Gradients in float64, and those of the less precise attention whose error sets their tolerance.

Both come from differentiating `reference.py`'s forward mathematics, so no gradient is written here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from attnc import table
from attnc.compiler.lang.sources import tables_given
from attnc.compiler.lang.tracing import trace

from .arithmetic import arithmetic_for, dtype_name
from .arrays import NUMPY, Arrays
from .latent import as_blocks
from .lists import Listed
from .programs import ProgramTwins
from .reference import _MMA_TYPES, _Mathematics, _per_sequence, _spans
from .scenario import Arguments, placed
from .variants import Twins

_CACHES = ("kv_cache", "extra_kv_cache")
OPERANDS = ("q", "k", "v", *_CACHES)
_LEAST_PIECES = 16  # of a sequence's queries, so that the errors of a sum's terms show their spread
_KEPT_PER_SCORE = 8  # arrays that differentiation keeps, against the forward pass's one


@dataclass
class ExpectedGradient:
    exact: Any
    baseline: Any
    stray: Any  # what the rounding of the forward pass's output may add
    variance: Any  # of those two errors, from their sizes in each piece of the queries
    matters: Any  # False where no result depends on the input


@dataclass(frozen=True)
class ExpectedGradients:
    """By those of `OPERANDS`, "sinks" and the names of tables, each with its input's shape."""

    of: dict[str, ExpectedGradient]
    dtypes: dict[str, str]
    has_score: bool

    def only(self, tokens: slice) -> ExpectedGradients:
        """Of a dense batch's q, k and v."""
        of = {name: ExpectedGradient(*(x[:, tokens] for x in vars(self.of[name]).values())) for name in "qkv"}
        return replace(self, of=of)


def learned_tables(arguments: Arguments) -> dict[str, Any]:
    """Return the floating tables that a scenario's functions read."""
    functions = (arguments.get(role) for role in ("score", "program"))
    return {name: array for function in functions if function for name, array in function.tables.items()}


def with_named_tables(arguments: Arguments, put: Callable[[np.ndarray], Any]) -> Arguments:
    """Like `placed`, but floating tables are given by name, as only those get gradients."""
    tables = learned_tables(arguments)

    def name_or_put(array: np.ndarray) -> Any:
        name = next((name for name, known in tables.items() if known is array), None)
        return put(array) if name is None else table(name=name, dtype=array.dtype, ndim=array.ndim)

    functions = {
        role: arguments[role].build(name_or_put) for role in ("score", "program") if role in arguments
    }
    named = {"tables": {name: put(array) for name, array in tables.items()}} if tables else {}
    return placed(arguments | functions, put) | named


def count_softmaxes(arguments: Arguments) -> int:
    """A call has an LSE if this is 1."""
    if "program" not in arguments:
        return 1
    given = with_named_tables(arguments, lambda array: array)
    spec: Arguments = {"mask": given.get("mask"), "score": given.get("score"), "sinks": "sinks" in given}
    spec |= {"head_dim": given["q"].shape[-1], "v_head_dim": given.get("v_head_dim", 512)}
    spec |= {"v_head_dim": given["v"].shape[-1]} if "v" in given else {}
    with tables_given(given.get("tables")):
        return len(trace(given["program"], **spec).softmaxes)


def random_gradients(results: Sequence[Any], q: Any, seed: int = 0, arrays: Arrays = NUMPY) -> list[Any]:
    """Return one like each result. A token whose row of `q` is NaN, as padding may be, gets NaN too."""
    random, drawn = np.random.default_rng(seed), []
    is_stale = (q != q).any(-1)
    for result in results:
        values = arrays.normal(random, *result.shape)
        values[is_stale if result.ndim == q.ndim else is_stale.swapaxes(-1, -2)] = math.nan
        drawn.append(arrays.cast(values, _SHORT_NAMES[dtype_name(result)]))
    return drawn


_SHORT_NAMES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}


@dataclass
class _Piece:
    """Some queries of one sequence, and all its keys."""

    places: dict[str, tuple[Any, ...]]  # of its tokens in q, k and v
    where: tuple[Any, ...]  # a mask's arguments
    times: Any = None  # how often each list names each key
    order: Any = None  # for a list of tokens: which of the caches' `places` each of its keys is
    inputs: dict[str, Any] = field(default_factory=dict)  # in float64


def expected_gradients(arguments: Arguments, d_outs: Sequence[Any], d_lse: Any = None) -> ExpectedGradients:
    """Take a scenario's arguments, as NumPy arrays or PyTorch tensors, and a gradient for each output."""
    q = arguments["q"]
    arithmetic, dtype = arithmetic_for(q), _MMA_TYPES.get(dtype_name(q), dtype_name(q))
    inputs: Arguments = {name: arguments[name] for name in (*OPERANDS, "sinks") if name in arguments}
    inputs |= learned_tables(arguments)
    of = {
        name: ExpectedGradient(*(arithmetic.wide(np.zeros(array.shape)) for _ in range(5)))
        for name, array in inputs.items()
    }
    # Without a softmax no output is read back, and the strays only show which inputs matter.
    roundoff = (
        (2.0**-8 if "bfloat16" in (dtype, dtype_name(d_outs[0])) else 2.0**-11)
        if count_softmaxes(arguments)
        else 2.0**-60
    )
    random = np.random.default_rng(0)
    by_token = [*(d_out.reshape(*q.shape[:-2], math.prod(d_out.shape[-2:])) for d_out in d_outs)]
    by_token += [] if d_lse is None else [d_lse.swapaxes(-1, -2)]
    pieces = _listed_pieces if "kv_cache" in arguments else _pieces
    for piece in pieces(arguments, arithmetic.to_numpy(sum((each != 0).sum(-1) for each in by_token))):
        piece.inputs = {
            name: arithmetic.wide(array[piece.places.get(name, ...)]) for name, array in inputs.items()
        }
        for name in "kv" if piece.times is not None else ():  # a key that no list names may be NaN
            is_named = piece.times.sum((0, 1, 2))[:, None, None] > 0
            piece.inputs[name] = arithmetic.module.where(is_named, piece.inputs[name], 0.0)
        rows = piece.places["q"]
        d_results = [arithmetic.wide(d_out[rows]).swapaxes(0, 1) for d_out in d_outs]
        d_results.append(
            0 * d_results[0][..., 0] if d_lse is None else arithmetic.wide(d_lse.swapaxes(-1, -2)[rows]).T
        )
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            found = _differentiate(
                arguments, piece, d_results, dtype, roundoff * random.choice((-1, 1), d_results[-1].shape)
            )
        for name, exact, baseline, stray in zip(inputs, *found, strict=True):
            total, place = of[name], piece.places.get(name, ...)
            total.exact[place] += exact
            total.baseline[place] += baseline
            total.stray[place] += stray
            total.variance[place] += (baseline - exact) ** 2 + (stray / 2) ** 2  # a stray is two deviations
            total.matters[place] += abs(exact) + abs(stray)
    for name, total in of.items():
        total.matters = (total.matters.sum(-1)[..., None] if name in OPERANDS else total.matters) != 0
    dtypes = {name: dtype_name(array) for name, array in inputs.items()} | {"sinks": "float32"}
    return ExpectedGradients(of, dtypes, "score" in arguments or "program" in arguments)


def _pieces(arguments: Arguments, has_gradient: np.ndarray) -> Iterator[_Piece]:
    """Leave out the queries whose results have no gradient."""
    q, k, given = arguments["q"], arguments["k"], arguments.get
    arithmetic, heads = arithmetic_for(q), q.shape[-2]
    q_spans = _spans(q, given("cu_seqlens_q"), given("q_lens"), None)
    kv_starts = given("cu_seqlens_k", given("cu_seqlens_q") if k.ndim == 3 else None)
    kv_spans = _spans(k, kv_starts, given("kv_lens"), None)
    q_offsets, kv_offsets = (_per_sequence(given(name), len(q_spans)) for name in ("q_offset", "kv_offset"))
    listed = (
        Listed.of(arguments["key_blocks"], arguments["block_size"]) if "key_blocks" in arguments else None
    )
    for b, ((q_start, q_len), (kv_start, kv_len)) in enumerate(zip(q_spans, kv_spans, strict=True)):
        keys = (*[b] * (k.ndim - 3), slice(kv_start, kv_start + kv_len))
        first_query = kv_len - q_len if q_offsets is None else q_offsets[b]
        most = arithmetic.scores_at_once // (_KEPT_PER_SCORE * heads * max(kv_len, 1))
        rows = np.flatnonzero((has_gradient[b] if q.ndim == 4 else has_gradient)[q_start : q_start + q_len])
        step = max(min(most, len(rows) // _LEAST_PIECES), 1)
        for some in (rows[start : start + step] for start in range(0, len(rows), step)):
            where = (
                arithmetic.indices([[[b]]]),
                arithmetic.indices(np.arange(heads))[:, None, None],
                arithmetic.indices(first_query + some)[None, :, None],
                arithmetic.indices((kv_offsets[b] if kv_offsets else 0) + np.arange(kv_len))[None, None, :],
            )
            queries = (*[b] * (q.ndim - 3), arithmetic.indices(q_start + some))
            times = listed and arithmetic.wide(listed.times(b, some, heads, kv_len))
            yield _Piece({"q": queries, "k": keys, "v": keys}, where, times)


def _listed_pieces(arguments: Arguments, has_gradient: np.ndarray) -> Iterator[_Piece]:
    """One for each query of an MLA call, with only the rows that its lists name."""
    q, given = arguments["q"], arguments.get
    indices, starts = arithmetic_for(q).indices, given("cu_seqlens_q")
    pools = [pool for pool in ("", "extra_") if f"{pool}kv_cache" in arguments]
    caches, table = [arguments[f"{pool}kv_cache"] for pool in pools], given("page_table")
    lists = (
        x for pool in pools for x in as_blocks(given(f"{pool}indices"), given(f"{pool}index_lens"), starts)
    )
    listed, q_spans = Listed(tuple(lists), (1, 1)), _spans(q, starts, None, None)
    slots = [len(cache) * cache.shape[1] for cache in caches]
    kv_lens, q_offsets, kv_offsets = (
        _per_sequence(given(name), len(q_spans)) for name in ("kv_lens", "q_offset", "kv_offset")
    )
    for b, (q_start, q_len) in enumerate(q_spans):
        kv_len = kv_lens[b] if kv_lens else slots[0]
        rows = np.flatnonzero((has_gradient[b] if q.ndim == 4 else has_gradient)[q_start : q_start + q_len])
        for query, _, keys, in_second in listed.meetings(b, rows, 1, (kv_len, slots[-1])):
            places, order = {"q": (*[b] * (q.ndim - 3), indices(q_start + query))}, np.zeros_like(keys)
            for pool, cache in zip(pools, caches, strict=True):
                size, own = cache.shape[1], keys[in_second == bool(pool)]
                if table is not None and not pool:
                    own = np.array(table[b].tolist(), np.int64)[own // size] * size + own % size
                named, numbers = np.unique(own, return_inverse=True)
                order[in_second == bool(pool)] = numbers + (len(places["kv_cache"][0]) if pool else 0)
                places[f"{pool}kv_cache"] = indices(named // size), indices(named % size)
            where = (
                indices([[[b]]]),
                indices(np.arange(q.shape[-2]))[:, None, None],
                indices((q_offsets[b] if q_offsets else kv_len - q_len) + query)[None, :, None],
                indices((kv_offsets[b] if kv_offsets else 0) + keys)[None, None, :],
            )
            yield _Piece(places, where, order=indices(order))


def _differentiate(
    arguments: Arguments, piece: _Piece, d_results: list[Any], dtype: str, roundoffs: np.ndarray
) -> tuple[list[Any], ...]:
    """Return the exact gradients, the baseline's, and the strays."""
    arithmetic = arithmetic_for(arguments["q"])

    def pullback(rounding: str | None) -> tuple[list[Any], Callable[..., list[Any]]]:
        def results(*inputs: Any) -> list[Any]:
            return _attend(arguments, dict(zip(piece.inputs, inputs)), piece, rounding, len(d_results) - 1)

        return arithmetic.pullback(results, list(piece.inputs.values()))

    results, exact = pullback(None)
    # An infinite result, such as the LSE of no keys, is a constant.
    *d_outs, d_lse = (
        arithmetic.module.where(abs(x) == math.inf, 0.0, d_x) for x, d_x in zip(results, d_results)
    )
    # A fused backward pass reads the mean of each row's dP off the rounded output, and an error in that mean
    # acts as a gradient of the LSE does. Unlike the output's, that gradient does not cancel with one key.
    squares = 2.0**-100 + sum(((x * d_x) ** 2).sum(-1) for x, d_x in zip(results, d_outs) if x.shape[-1] > 1)
    errors = arithmetic.wide(roundoffs) * squares**0.5 * (abs(results[-1]) < math.inf)
    strays = exact([*(0 * d_out for d_out in d_outs), errors])
    return exact([*d_outs, d_lse]), pullback(dtype)[1]([*d_outs, d_lse]), strays


def _attend(
    arguments: Arguments, inputs: Mapping[str, Any], piece: _Piece, dtype: str | None, outputs: int
) -> list[Any]:
    """Return each output, and then the LSE."""
    arithmetic, (_, heads, depth) = arithmetic_for(arguments["q"]), inputs["q"].shape
    mask, score, program = (_reading(arguments.get(role), inputs) for role in ("mask", "score", "program"))
    if piece.times is not None:
        mask, score = _listing(arithmetic.module, piece, mask, score)
    scale, sinks = (
        arguments.get("scale", depth**-0.5),
        inputs.get("sinks", arithmetic.wide([-math.inf] * heads)),
    )
    if piece.order is not None:
        rows = [x.reshape(len(x), 1, depth) for name, x in inputs.items() if name in _CACHES]
        keys = arithmetic.module.concatenate(rows, 0)[piece.order]
        inputs = {**inputs, "k": keys, "v": keys[..., : arguments.get("v_head_dim", 512)]}
    q, k, v = (inputs[name].swapaxes(0, 1) for name in "qkv")
    dropout = (arguments["dropout_p"], arguments["dropout_seed"]) if arguments.get("dropout_p") else None
    results = [
        _Mathematics(arithmetic, scale, mask, score, sinks, None, program, output, dropout).attend(
            q, k, v, piece.where, dtype
        )
        for output in range(outputs)
    ]
    return [*(out for out, _ in results), results[0][1]]


def _listing(module: Any, piece: _Piece, mask: Any, score: Any) -> tuple[Any, Any]:
    """Under a softmax, a key that is named n times has log n added to its score."""
    times = piece.times[0] * (1 if mask is None else mask(*piece.where) != 0) + piece.times[1]
    bias = module.log(module.where(times > 0, times, 1.0))

    def of_head(values: Any, head: Any) -> Any:  # a program is run for one head at a time
        return values[head] if isinstance(head, int) else values

    return (
        lambda b, h, *_: of_head(times, h) > 0,
        lambda s, b, h, *at: (s if score is None else score(s, b, h, *at)) + of_head(bias, h),
    )


def _reading(function: Twins | ProgramTwins | None, inputs: Mapping[str, Any]) -> Any:
    return function and function.reading({name: inputs[name] for name in function.tables})
