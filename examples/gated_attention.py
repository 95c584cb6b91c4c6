"""Each output is multiplied by a sigmoid gate before it is stored. Needs no GPU."""

import numpy as np
from ml_dtypes import bfloat16

import attnc
from attnc.lang import inf, sigmoid, softmax, where

gates = attnc.table(name="gates", dtype="bf16", ndim=4)  # shaped as the output


def gated_attention(q, k, v, at):
    weights = softmax(where(at.visible, at.score((q @ k.T) * at.scale), -inf))
    return (weights @ v) * sigmoid(gates[at.batch, at.query - at.q_offset, at.head])


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 200, 2, 64)).astype(bfloat16)
    options = {"mask": attnc.masks.causal(), "tables": {"gates": np.zeros_like(q)}}
    out = attnc.attention(q, k, v, program=gated_attention, **options)
    print("Gates of 0 keep", (out[0, 0] / v[0, 0]).astype(float).mean(), "of the first token's value")
