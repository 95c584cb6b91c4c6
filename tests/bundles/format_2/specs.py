"""What bundle.tar.xz was built from."""

import attnc
from attnc.lang import inf, sigmoid, softmax, where

gates = attnc.table(name="gates", dtype="f16", ndim=3)


def gated_and_largest(q, k, v, at):
    scores = where(at.visible, (q @ k.T) * at.scale, -inf)
    return (softmax(scores) @ v) * sigmoid(gates[at.head, at.query % 37]), scores.max(-1, keepdims=True)


format_2 = attnc.Attention(
    q_heads=4,
    kv_heads=2,
    head_dim=64,
    dtype="f16",
    max_q_len=2,
    batch_invariant=True,
    backward=True,
    mask=attnc.masks.causal(),
    program=gated_and_largest,
)
