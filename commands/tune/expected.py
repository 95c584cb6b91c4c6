"""The right result of a job on a sample of its rows, in the form that the accuracy rule takes.

`verify.reference` calls a mask on arrays, which a program, `attnc.lang` and a named table do not allow. This
evaluates the traced graph instead. No schedule has touched that yet, and schedules are what is in doubt.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from attnc.compiler.evaluate import Evaluation
from attnc.compiler.graph import QUERIES, Node, in_order
from attnc.dtypes import LONG_NAMES

from ..verify.arithmetic import E4M3, TF32, NumpyArithmetic
from ..verify.reference import Expected
from .inputs import Inputs
from .job import Job

SAMPLED_SCORES = 1 << 23  # about a second's work
FEWEST_ROWS = 4


class GraphAttention(Evaluation):
    """One KV head of one sequence. With a `dtype`, it rounds as that type's baseline does."""

    def __init__(
        self, positions: Mapping[str, Any], lookups: Mapping[str, Any], operands: dict[str, np.ndarray]
    ) -> None:
        super().__init__(positions, lookups.__getitem__)
        self._operands = operands
        self._lses: dict[Node, Any] = {}
        self.lse: Any = 0.0  # stays so in a program with no softmax

    def run(self, output: Node, dtype: str | None) -> np.ndarray:
        """Return [heads, queries, columns]. Values have those axes, with the keys before the last."""
        self._dtype = dtype
        self[output]  # computes, as the kernel does, all that is independent of Q, K and V
        values: dict[Node, Any] = {}
        with np.errstate(all="ignore"):
            for node in in_order(output):
                known = self[node]
                values[node] = (
                    self._wide(node, [values[arg] for arg in node.args]) if known is None else known
                )
        return np.asarray(self._stored(values[output]))[:, :, 0]

    def _wide(self, node: Node, args: list[Any]) -> Any:
        attrs = node.attrs
        if node.op == "operand":  # the cache's own scales are already in its values
            rows = np.ones(node.columns) if attrs["block"] else self._operands[attrs["array"]]
            rows = rows[..., : node.columns]  # a latent cache may keep its last columns in another array
            return rows[:, :, None] if node.shape[0] == QUERIES else rows
        if node.op == "row":
            return self._read(attrs["array"])[
                tuple(np.broadcast_to(x, np.shape(x) or (1,))[..., 0] for x in args)
            ]
        if node.op == "slice":
            return args[0][..., attrs["start"] : attrs["start"] + node.columns]
        if node.op == "concat":
            shape = np.broadcast_shapes(*(part.shape[:-1] for part in args))
            return np.concatenate([np.broadcast_to(part, (*shape, part.shape[-1])) for part in args], -1)
        if node.op == "contract":
            queries, keys = map(self._multiplied, args)
            return self._stored(np.tensordot(queries[:, :, 0], keys.reshape(-1, keys.shape[-1]).T, 1))[
                ..., None
            ]
        if node.op == "softmax":
            scores = self._stored(self._pairs(args[0]))
            return self._softmax(node, scores, *(np.atleast_1d(sink)[..., 0] for sink in args[1:]))[..., None]
        if node.op == "lse":
            return self._lses[node.args[0]][..., None, None]
        if node.op == "mix":
            weights = args[0] if node.args[0].op == "softmax" else self._multiplied(args[0])
            values = self._multiplied(args[1]).reshape(-1, node.columns)
            return np.tensordot(self._pairs(weights), values, 1)[:, :, None]
        if node.op == "reduce":
            source, axis = (
                (args[0], -1) if attrs["over"] == "column" else (self._pairs(args[0])[..., None], -2)
            )
            return getattr(source, attrs["kind"])(axis, keepdims=True)
        kind = {"f32": np.float64, "bool": np.bool_}.get(node.dtype, np.int64)
        return np.asarray(self._compute(node, args)).astype(kind, copy=False)

    def _pairs(self, value: Any) -> np.ndarray:
        shapes = (self._positions[name].shape for name in ("head", "query", "key"))
        return np.broadcast_to(value, np.broadcast_shapes(*shapes))[..., 0]

    def _softmax(self, node: Node, scores: np.ndarray, sink: Any = -np.inf) -> np.ndarray:
        top = np.maximum(scores.max(-1, keepdims=True), sink)
        top = np.where(top == -np.inf, 0.0, top)
        terms = np.exp(scores - top)
        total = terms.sum(-1, keepdims=True) + np.exp(sink - top)
        self.lse = self._lses[node] = (top + np.log(total))[..., 0]
        total[total == 0] = 1
        if self._dtype in (E4M3, TF32):
            return np.asarray(NumpyArithmetic().rounded(terms, self._dtype) / total)
        return np.asarray(self._multiplied(terms / total))

    def _multiplied(self, values: Any) -> Any:
        return values if self._dtype in (None, E4M3) else NumpyArithmetic().rounded(values, str(self._dtype))

    def _stored(self, values: Any) -> Any:
        return values if self._dtype == TF32 else self._multiplied(values)


def expected_of(job: Job, inputs: Inputs, number: int = 0) -> Expected:
    """`number` picks one of the program's outputs."""
    problem, work = job.problem, inputs.work
    output = problem.outputs[number].value
    types = [node.attrs["rounded"] for node in problem.nodes if "rounded" in node.attrs]
    multiplied = "e4m3" if "e4m3" in types else next(iter(types), "f32")
    dtype = E4M3 if job.default.fp8_mma else TF32 if multiplied == "f32" else LONG_NAMES[multiplied]
    lengths, group = work.lengths, problem.q_heads // problem.kv_heads
    sequences = sorted({0, int(lengths.argmax()), work.batch - 1})
    count = max(SAMPLED_SCORES // (problem.q_heads * int(lengths[sequences].sum())), FEWEST_ROWS)
    drawn = np.random.default_rng(0).choice(work.q_len, min(count, work.q_len), replace=False)
    rows = np.union1d(drawn, [0, work.q_len - 1])

    shape = (len(sequences), len(rows), problem.q_heads)
    (out, baseline), lse = np.empty((2, *shape, output.columns)), np.empty(shape)
    for index, b in enumerate(sequences):
        keys, kv_len = inputs.key_positions(b)
        for kv_head in range(problem.kv_heads):
            heads = slice(kv_head * group, (kv_head + 1) * group)
            positions = {
                "batch": b,
                "kv_head": kv_head,
                "head": np.arange(problem.q_heads)[heads, None, None, None],
                "query": (kv_len - work.q_len + rows)[None, :, None, None],
                "key": keys[None, None, :, None],
                "q_len": work.q_len,
                "kv_len": kv_len,
                "q_offset": kv_len - work.q_len,
                "kv_offset": 0,
                "query_start": 0,
                "in_second_list": False,
                "scale": inputs.scale,
                "dropout_p": inputs.arguments.get("dropout_p", 0.0),
            }
            attention = GraphAttention(positions, inputs.lookups, inputs.operands(b, rows, kv_head, heads))
            baseline[index, :, heads] = attention.run(output, dtype).swapaxes(0, 1)
            out[index, :, heads] = attention.run(output, None).swapaxes(0, 1)
            lse[index, :, heads] = np.transpose(attention.lse)
    starts = np.array(sequences) * (work.q_len if job.spec.ragged else 0)
    return Expected(
        np.repeat(sequences, len(rows)),
        (starts[:, None] + rows).ravel(),
        np.concatenate(out),
        np.concatenate(baseline),
        np.concatenate(lse),
        dtype,
        has_score=bool(job.spec.score or getattr(job.spec, "program", None)),
    )
