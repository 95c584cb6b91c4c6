"""Differential attention: the difference of two softmaxes, in one pass over the keys. Needs no GPU."""

import numpy as np

import attnc
from attnc.lang import inf, softmax, where

strength = attnc.table(name="strength", dtype="f32", ndim=1)  # for each head


def differential_attention(q, k, v, at):
    def weights(columns):
        scores = at.score((q[:, columns] @ k[:, columns].T) * at.scale)
        return softmax(where(at.visible, scores, -inf))

    half = q.shape[-1] // 2
    return weights(slice(half)) @ v - strength[at.head] * (weights(slice(half, None)) @ v)


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 200, 2, 64)).astype(np.float16)
    options = {"mask": attnc.masks.causal(), "tables": {"strength": np.float32([0.8, 0.2])}}
    out = attnc.attention(q, k, v, program=differential_attention, **options)
    print("The first token keeps", (out[0, 0] / v[0, 0]).mean(-1).round(2), "of its value")
