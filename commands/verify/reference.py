"""Attention in float64, and the less precise attention whose error sets the tolerance.

Nothing here touches the compiler: mask and score functions are simply called on arrays of indices.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from types import SimpleNamespace
from typing import Any

import numpy as np

from .arithmetic import E4M3, TF32, Arithmetic, arithmetic_for, dtype_name
from .dropout import dropout_factors
from .formats import block_scaled
from .lists import Listed, Meeting

Function = Callable[..., Any]

LARGEST_E4M3 = 448
_MMA_TYPES = {"float32": TF32, "float8_e4m3fn": "float16"}  # by the type of Q, where they differ


@dataclass(frozen=True)
class Expected:
    """The right result, one entry per query token. Padding past `q_lens` has no entry."""

    sequences: np.ndarray  # [rows]
    tokens: np.ndarray  # [rows], along the output's token axis
    out: np.ndarray  # [rows, heads, depth]
    baseline: np.ndarray  # like `out`, computed in `dtype`
    lse: np.ndarray  # [rows, heads]
    dtype: str
    has_score: bool
    padding: np.ndarray | None = None  # [batch, tokens], True past `q_lens`

    def only(self, rows: np.ndarray) -> Expected:
        names = ("sequences", "tokens", "out", "baseline", "lse")
        return replace(self, **{name: getattr(self, name)[rows] for name in names})


@dataclass(frozen=True)
class _Mathematics:
    arithmetic: Arithmetic
    scale: float
    mask: Function | None
    score: Function | None
    sinks: Any
    weights: Function | None
    program: Function | None = None
    output: int = 0
    dropout: tuple[float, Any] | None = None  # the probability and the seed
    spares_inputs: bool = False  # a program's products round only what it has computed

    def _factors(self, where: tuple[Any, ...]) -> Any:
        assert self.dropout is not None
        b, *others = map(self.arithmetic.to_numpy, where)
        return self.arithmetic.wide(dropout_factors(*self.dropout, b.item(), *others))

    def attend(self, q: Any, k: Any, v: Any, where: tuple[Any, ...], dtype: str | None) -> tuple[Any, Any]:
        """Take [heads, tokens, depth] arrays. With a `dtype`, round as that type's baseline does.

        A 16-bit baseline rounds whatever a framework would store. TF32's rounds only the MMAs' operands,
        and FP8's only the weights, as its other operands were e4m3 before they were scaled.
        """

        def operand(values: Any) -> Any:
            return values if dtype in (None, E4M3) else self.arithmetic.rounded(values, str(dtype))

        def stored(values: Any) -> Any:
            return values if dtype == TF32 else operand(values)

        if self.program is not None:
            return self._run_program(q, k, v, where, dtype)
        xp = self.arithmetic.module
        (heads, rows, depth), (kv_heads, keys, _) = q.shape, k.shape
        grouped = operand(q).reshape(kv_heads, heads // kv_heads * rows, depth)
        scores = stored(grouped @ operand(k).swapaxes(1, 2)).reshape(heads, rows, keys)
        scores = stored(scores * self.scale)
        if self.score is not None:
            scores = stored(self.score(scores, *where) + xp.zeros_like(scores))
        if self.mask is not None:
            scores = xp.where(self.arithmetic.wide(self.mask(*where)) != 0, scores, -math.inf)
        terms, total, lse = self._softmax(scores)
        if self.weights is not None:
            weights = operand(self.weights(scores))
        elif dtype == E4M3:
            weights = self.arithmetic.rounded(terms, E4M3) / total
        else:
            weights = operand(terms) / total if dtype == TF32 else operand(terms / total)
        if self.dropout:
            weights = stored(weights * self._factors(where))
        out = weights.reshape(kv_heads, heads // kv_heads * rows, keys) @ operand(v)
        return stored(out).reshape(heads, rows, v.shape[2]), lse

    def _run_program(
        self, q: Any, k: Any, v: Any, where: tuple[Any, ...], dtype: str | None
    ) -> tuple[Any, Any]:
        """On NumPy arrays, one head at a time. The LSE is that of the last scores that it makes."""
        assert self.program is not None
        outs, lses = [], []
        for head, kv_head in ((head, head * len(k) // len(q)) for head in range(len(q))):
            place, shape = (int(where[0].item()), head, where[2][0], where[3][0]), (q.shape[1], k.shape[1])
            seen: list[Any] = []

            def score(scores: Any, place: Any = place, seen: Any = seen) -> Any:
                seen.append(scores if self.score is None else self.score(scores, *place) + 0 * scores)
                return seen[-1]

            visible = np.broadcast_to(True if self.mask is None else self.mask(*place) != 0, shape)
            at = SimpleNamespace(head=head, kv_head=kv_head, query=place[2], key=place[3], scale=self.scale)
            vars(at).update(
                visible=visible, score=score, sink=self.sinks[head], spares_inputs=self.spares_inputs
            )
            if self.dropout:
                at.dropout_factors = self._factors(where)[head]
            outs.append(self.program(q[head], k[kv_head], v[kv_head], at, dtype)[self.output])
            lses.append(np.where(visible, seen[-1], -math.inf))
        out, (_, _, lse) = _stacked(outs), self._softmax(_stacked(lses))
        return self.arithmetic.rounded(out, str(dtype)) if dtype not in (None, TF32, E4M3) else out, lse

    def _softmax(self, scores: Any) -> tuple[Any, Any, Any]:
        """Return the unnormalized weights, what divides them, and the LSE."""
        xp = self.arithmetic.module
        sinks = self.sinks[:, None, None] + self.arithmetic.wide(np.zeros((1, scores.shape[1], 1)))
        logits = xp.concatenate([scores, sinks], -1)
        top = xp.amax(logits, -1)[..., None]
        top = xp.where(top == -math.inf, 0.0, top)
        terms = xp.exp(logits - top)
        total = terms.sum(-1)[..., None]
        return terms[..., :-1], xp.where(total == 0, 1.0, total), (top + xp.log(total))[..., 0]


def _stacked(heads: list[Any]) -> Any:
    """In a baseline, each head's arrays have a class of their own, and np.stack takes at most 64 classes."""
    return np.stack([np.asarray(each) if isinstance(each, np.ndarray) else each for each in heads])


@dataclass(frozen=True)
class _Sequence:
    mathematics: _Mathematics
    number: int
    queries: Any  # as they are stored
    q_scale: Any
    keys: Any  # [heads, tokens, depth]
    values: Any
    first_query: int
    first_key: int
    dtype: str
    lse_of_rounded: bool
    row_scales: Any  # None, or for the queries: [tokens, heads or 1, 1]

    def solve(self, chunk: np.ndarray, tokens: np.ndarray | None = None) -> list[np.ndarray]:
        """Return the output, its baseline and the LSE. `tokens` has each key's place, if they are in none."""
        attend, arithmetic = self.mathematics.attend, self.mathematics.arithmetic
        tokens = np.arange(self.keys.shape[1]) if tokens is None else tokens
        where = (
            arithmetic.indices([[[self.number]]]),
            arithmetic.indices(np.arange(self.queries.shape[1]))[:, None, None],
            arithmetic.indices(self.first_query + chunk)[None, :, None],
            arithmetic.indices(self.first_key + tokens)[None, None, :],
        )
        some = _dequantized(
            arithmetic, arithmetic.take(self.queries, arithmetic.indices(chunk)), self.q_scale, self.number
        )
        own = 1.0
        if self.row_scales is not None:
            own = arithmetic.wide(arithmetic.take(self.row_scales, arithmetic.indices(chunk))).swapaxes(0, 1)
        unscaled, some = some, some * own
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            out, lse = attend(some, self.keys, self.values, where, None)
            baseline, _ = attend(some, self.keys, self.values, where, self.dtype)
            if self.lse_of_rounded and self.mathematics.program is not None:
                sparing = replace(self.mathematics, spares_inputs=self.dtype != TF32)
                _, lse = sparing.attend(some, self.keys, self.values, where, self.dtype)
            elif self.lse_of_rounded:
                rounded_q, rounded_k = (
                    arithmetic.rounded(each, self.dtype) for each in (unscaled, self.keys)
                )
                _, lse = attend(rounded_q * own, rounded_k, self.values, where, None)
        return [arithmetic.to_numpy(x.swapaxes(0, 1)) for x in (out, baseline, lse)]

    def _solve_meeting(self, meeting: Meeting, extra_keys: Any) -> list[np.ndarray]:
        mathematics, arithmetic, mask = self.mathematics, self.mathematics.arithmetic, self.mathematics.mask
        first, second = (
            arithmetic.indices(meeting.keys[part]) for part in (~meeting.in_second, meeting.in_second)
        )
        others = [self.keys, self.values]
        if extra_keys is not None:
            others = [extra_keys[None], extra_keys[None, :, : self.values.shape[2]]]
        elif mask is not None:
            is_full = arithmetic.indices(meeting.in_second) != 0
            mathematics = replace(mathematics, mask=lambda *at: (mask(*at) != 0) | is_full)
        keys, values = (
            arithmetic.module.concatenate([own[:, first], other[:, second]], 1)
            for own, other in zip((self.keys, self.values), others, strict=True)
        )
        met = replace(self, mathematics=mathematics, keys=keys, values=values)
        return [each[:, meeting.heads] for each in met.solve(meeting.queries, meeting.keys)]

    def solve_listed(self, chunk: np.ndarray, listed: Listed, extra_keys: Any) -> list[np.ndarray]:
        lengths = self.keys.shape[1], self.keys.shape[1] if extra_keys is None else len(extra_keys)
        meetings = listed.meetings(self.number, chunk, self.queries.shape[1], lengths)
        blocks = (
            [np.concatenate(x, 1) for x in zip(*(self._solve_meeting(each, extra_keys) for each in heads))]
            for _, heads in groupby(meetings, lambda meeting: meeting.queries[0])
        )
        return [np.concatenate(each) for each in zip(*blocks)]


def reference(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Function | None = None,
    score: Function | None = None,
    scale: float | None = None,
    sinks: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    q_lens: Any = None,
    kv_lens: Any = None,
    page_table: Any = None,
    key_blocks: Any = None,
    block_size: tuple[int, int] = (1, 1),
    extra_keys: Any = None,
    q_scale: Any = None,
    q_row_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    cache: str | None = None,
    k_block_scale: Any = None,
    v_block_scale: Any = None,
    fp8_mma: bool = False,
    out_scale: Any = None,
    q_offset: Any = None,
    kv_offset: Any = None,
    dropout_p: float = 0.0,
    dropout_seed: Any = None,
    rows: Sequence[int] | None = None,
    weights: Function | None = None,
    program: Function | None = None,
    output: int = 0,
    fp8_mmas: bool = False,
    lse_of_rounded: bool = False,
) -> Expected:
    """Compute what `attnc.attention` should return for the same NumPy arrays or PyTorch tensors.

    `rows` limits the work to those queries of each sequence. `weights` replaces the softmax. A `program` is
    one of `programs.py`, and `output` picks one of its results. With
    `lse_of_rounded`, the LSE is that of Q and K once they are rounded to the MMAs' type. A second list
    in `key_blocks` is of full blocks, or of the `extra_keys`, which are their own values.
    """
    arithmetic, dtype = arithmetic_for(q), _MMA_TYPES.get(dtype_name(q), dtype_name(q))
    dtype = E4M3 if fp8_mmas or fp8_mma else dtype
    if cache and cache.startswith("nvfp4"):
        k, v = block_scaled("k", k, k_block_scale, cache), block_scaled("v", v, v_block_scale, cache)
    heads, depth = q.shape[-2:]
    mathematics = _Mathematics(
        arithmetic,
        depth**-0.5 if scale is None else float(scale),
        mask,
        score,
        arithmetic.wide([-math.inf] * heads if sinks is None else sinks),
        weights,
        program,
        output,
        (dropout_p, dropout_seed) if dropout_p else None,
    )
    q_spans = _spans(q, cu_seqlens_q, q_lens, None)
    kv_spans = _spans(k, cu_seqlens_k, kv_lens, page_table)
    q_offsets, kv_offsets = _per_sequence(q_offset, len(q_spans)), _per_sequence(kv_offset, len(q_spans))

    pieces, listed = [], None if key_blocks is None else Listed.of(key_blocks, block_size)
    for b, ((q_start, q_len), (kv_start, kv_len)) in enumerate(zip(q_spans, kv_spans, strict=True)):
        pages = None if page_table is None else page_table[b]
        keys = _dequantized(arithmetic, tokens_of(arithmetic, k, b, kv_start, kv_len, pages), k_scale, b)
        values = _dequantized(arithmetic, tokens_of(arithmetic, v, b, kv_start, kv_len, pages), v_scale, b)
        queries = tokens_of(arithmetic, q, b, q_start, q_len, None)
        first_query = kv_len - q_len if q_offsets is None else q_offsets[b]
        first_key = 0 if kv_offsets is None else kv_offsets[b]
        own = None if q_row_scale is None else tokens_of(arithmetic, q_row_scale, b, q_start, q_len, None)
        sequence = _Sequence(
            mathematics, b, queries, q_scale, keys, values, first_query, first_key, dtype, lse_of_rounded, own
        )
        for chunk in _chunks(rows, q_len, arithmetic.scores_at_once // (heads * max(kv_len, 1))):
            chunk = np.sort(chunk) if listed else chunk
            solved = sequence.solve_listed(chunk, listed, extra_keys) if listed else sequence.solve(chunk)
            if out_scale is not None:
                divisor = arithmetic.to_numpy(_by_head(arithmetic, out_scale, b, heads))[:, 0]
                solved[:2] = ((x / divisor).clip(-LARGEST_E4M3, LARGEST_E4M3) for x in solved[:2])
            pieces.append((np.full(len(chunk), b), q_start + chunk, *solved))
    no_index, no_out = np.zeros(0, np.int64), np.zeros((0, heads, v.shape[-1]))
    pieces = pieces or [(no_index, no_index, no_out, no_out, np.zeros((0, heads)))]
    sequences, tokens, out, baseline, lse = (np.concatenate(column) for column in zip(*pieces, strict=True))
    padding = None if q_lens is None else np.arange(q.shape[1]) >= np.array(q_lens.tolist())[:, None]
    return Expected(sequences, tokens, out, baseline, lse, dtype, (score or program) is not None, padding)


def _spans(array: Any, offsets: Any, lengths: Any, page_table: Any) -> list[tuple[int, int]]:
    """Return each sequence's first token and length."""
    if page_table is not None:
        spans = [(0, page_table.shape[1] * array.shape[1])] * page_table.shape[0]
    elif offsets is not None:
        bounds = offsets.tolist()
        spans = [(start, stop - start) for start, stop in zip(bounds, bounds[1:], strict=False)]
    else:
        spans = [(0, array.shape[1])] * array.shape[0]
    if lengths is None:
        return spans
    return [(start, length) for (start, _), length in zip(spans, lengths.tolist(), strict=True)]


def _per_sequence(value: Any, batch: int) -> list[int] | None:
    if value is None:
        return None
    plain = value.tolist() if hasattr(value, "tolist") else value
    return list(plain) if isinstance(plain, list | tuple) else [plain] * batch


def tokens_of(arithmetic: Arithmetic, array: Any, sequence: int, start: int, length: int, pages: Any) -> Any:
    """Return one sequence as [tokens, heads, depth]."""
    if pages is not None:
        page_size = array.shape[1]
        used = arithmetic.indices(pages[: -(-length // page_size)])
        return arithmetic.take(array, used).reshape(len(used) * page_size, *array.shape[2:])[:length]
    return array[start : start + length] if array.ndim == 3 else array[sequence, :length]


def _dequantized(arithmetic: Arithmetic, tokens: Any, scale: Any, sequence: int) -> Any:
    """Return [heads, tokens, depth] in float64."""
    values = arithmetic.wide(tokens).swapaxes(0, 1)
    return values if scale is None else values * _by_head(arithmetic, scale, sequence, len(values))


def _by_head(arithmetic: Arithmetic, scale: Any, sequence: int, heads: int) -> Any:
    """The scale is one number, or one for each head or group of heads, of each sequence or of all."""
    scales = arithmetic.wide(scale)
    own = (scales[sequence % len(scales)] if scales.ndim == 2 else scales).reshape(-1, 1, 1)
    return own[arithmetic.indices(np.arange(heads) * len(own) // heads)]


def _chunks(rows: Sequence[int] | None, q_len: int, size: int) -> Iterator[np.ndarray]:
    wanted = np.arange(q_len) if rows is None else np.array([row for row in rows if row < q_len], np.int64)
    step = max(size, 1)
    for start in range(0, len(wanted), step):
        yield wanted[start : start + step]
