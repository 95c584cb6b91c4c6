"""Trace a function, and evaluate its graph on a small grid of positions."""

import numpy as np

from attnc.compiler.evaluate import Evaluation
from attnc.compiler.graph import in_order
from attnc.compiler.lang.tracing import trace
from attnc.kernels.programs import softmax_attention

Q_LEN, KV_LEN, Q_OFFSET, KV_OFFSET = 5, 9, 4, 0
B, H, Q, KV = (
    axis.astype(np.int32) for axis in np.broadcast_arrays(*np.ix_(range(2), range(3), range(4, 9), range(9)))
)


def traced(program=softmax_attention, **options):
    return trace(program, **{"head_dim": 64, **options})


def ops(result):
    return [node.op for node in in_order(*result.outputs)]


def evaluate(result, node):
    def read(name):
        source = result.sources[name]
        array = np.asarray(source.array)
        return array if source.size_of_axis is None else np.array(array.shape[source.size_of_axis])

    lengths = {"q_len": Q_LEN, "kv_len": KV_LEN, "q_offset": Q_OFFSET, "kv_offset": KV_OFFSET}
    positions = {"batch": B, "head": H, "query": Q, "key": KV, **lengths}
    return np.broadcast_to(Evaluation(positions, read)[node], B.shape)


def visible(mask):
    result = traced(mask=mask)
    return evaluate(result, result.mask)


def value_of(function):
    """Return what `function(b, h, q_idx, kv_idx)` traces to, in its own type."""
    values = []

    def score(s, *position):
        values.append(function(*position))
        return s + values[0]

    return evaluate(traced(score=score), values[0].node)
