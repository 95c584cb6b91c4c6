"""Checks of a call that need both the traced program and the arrays' contents on the host."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from attnc.compiler.evaluate import Evaluation
from attnc.compiler.graph import Node, in_order
from attnc.compiler.lang.lines import diagnostic
from attnc.compiler.lang.tracing import Trace
from attnc.runtime.arrays import HOST
from attnc.runtime.call import Call
from attnc.runtime.lists import are_listed, check_lists, listed_tokens
from attnc.runtime.sequences import Read, Sequences, read_sequences
from attnc.runtime.simulation import check_work

from .errors import ArgumentError

_POSITIONS_AT_ONCE = 2**22
_SAMPLES = 2**14
_TILE = 128  # about the rows and keys that a kernel computes at once, visible or not


def inspect(trace: Trace, call: Call, read: Read) -> None:
    sequences = read_sequences(call, read)
    check_lists(call, sequences)
    if call.device == HOST:
        check_work(count_pairs(trace, call, sequences, read))
    check_lookups(trace, call, sequences, read)


def _positions(call: Call, sequences: Sequences, b: Any, h: Any, i: Any, j: Any) -> dict[str, Any]:
    positions = {name: values[b] for name, values in vars(sequences).items()}
    group = call.signature.axes["query"].heads // call.signature.axes["key"].heads
    query, key = positions["q_offset"] + i, positions["kv_offset"] + j
    return positions | {
        "batch": b,
        "head": h,
        "kv_head": h // group,
        "query": query,
        "key": key,
        "in_second_list": False,
        "scale": call.names["scale"],
        "dropout_p": call.names.get("dropout_p", 0.0),
    }


def count_pairs(trace: Trace, call: Call, sequences: Sequences, read: Read) -> int:
    """Estimate how many query-key pairs the kernel computes, from a sample of the mask."""
    kv_heads, heads = call.signature.axes["key"].heads, call.signature.axes["query"].heads
    rows = -(-sequences.q_len * (heads // kv_heads) // _TILE) * _TILE * kv_heads
    pairs = rows.astype(np.float64) * sequences.kv_len
    if not pairs.any():
        return 0
    if call.signature.axes["key"].lists:
        return int(rows.sum() * (listed_tokens(call, read) + _TILE))
    random = np.random.default_rng(0)
    b = random.choice(call.names["batch"], _SAMPLES, p=pairs / pairs.sum())
    h, i, j = (
        random.integers(0, stop, _SAMPLES) for stop in (heads, sequences.q_len[b], sequences.kv_len[b])
    )
    visible = Evaluation(_positions(call, sequences, b, h, i, j), read)[trace.mask]
    return int(pairs.sum() * (1 if visible is None else visible.mean()) + rows.sum() * _TILE)


def _blocks(call: Call, sequences: Sequences, leaves: set[str]) -> Iterator[dict[str, Any]]:
    """Cover every valid position, in blocks that are small along the axes that `leaves` vary on."""
    heads = np.arange(call.signature.axes["query"].heads)[:, None, None]
    for b in np.flatnonzero((sequences.q_len > 0) & (sequences.kv_len > 0)):
        q_len, kv_len = int(sequences.q_len[b]), int(sequences.kv_len[b])
        per_row = (kv_len if "key" in leaves else 1) * (len(heads) if leaves & {"head", "kv_head"} else 1)
        step, keys = max(_POSITIONS_AT_ONCE // per_row, 1), np.arange(kv_len)[None, None, :]
        for start in range(0, q_len, step):
            queries = np.arange(start, min(start + step, q_len))[None, :, None]
            yield _positions(call, sequences, b, heads, queries, keys)


def check_lookups(trace: Trace, call: Call, sequences: Sequences, read: Read) -> None:
    """Refuse an index outside its table, unless a mask or a guard discards what it reads."""
    for lookup in in_order(*trace.outputs):
        if (
            lookup.op not in ("lookup", "row")
            or lookup.attrs["array"] not in call.arguments.keys() & trace.sources.keys()
        ):
            continue
        name = lookup.attrs["array"]
        for axis, (index, size) in enumerate(zip(lookup.args, call.given[name].shape)):
            if size == 1 and trace.sources[name].broadcasts:
                continue
            for block in _blocks(call, sequences, {node.op for node in in_order(index)}):
                values = Evaluation(block, read)[index]
                if values is not None and ((values < -size) | (values >= size)).any():
                    _refuse_if_used(trace, call, block, read, lookup, axis)


def _refuse_if_used(
    trace: Trace, call: Call, block: dict[str, Any], read: Read, lookup: Node, axis: int
) -> None:
    name, queries = lookup.attrs["array"], block["query"]
    size = call.given[name].shape[axis]
    step = max(_POSITIONS_AT_ONCE // (block["head"].size * block["key"].size), 1)
    for start in range(0, queries.shape[1], step):
        part = block | {"query": queries[:, start : start + step]}
        lists = [np.True_]
        if call.signature.axes["key"].lists:
            tokens = part["query"].ravel() - part["q_offset"]
            lists = are_listed(call, read, part["batch"], tokens, part["key"].size)
        evaluation = Evaluation(part | {"in_second_list": ~lists[0]}, read)
        index = evaluation[lookup.args[axis]]
        wrong = ((index < -size) | (index >= size)) & (lists[0] | lists[-1])
        if wrong.any() and (wrong := wrong & evaluation.where_needed(trace.outputs, lookup)).any():
            wrong, *columns = np.broadcast_arrays(wrong, index, part["head"], part["query"], part["key"])
            value, h, q_idx, kv_idx = (column.flat[int(wrong.argmax())] for column in columns)
            message = (
                f"index {value} is outside axis {axis} of {trace.sources[name].label}, {call.given[name]}, "
                f"at b={block['batch']}, h={h}, q_idx={q_idx}, kv_idx={kv_idx}"
            )
            remedy = "enlarge the array or clamp the index; by default q_idx starts at kv_len - q_len"
            raise ArgumentError(diagnostic(lookup.line, message, remedy))
