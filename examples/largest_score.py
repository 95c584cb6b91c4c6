"""Attention that also returns each row's largest score, as QK clipping needs. Needs no GPU."""

import numpy as np

import attnc
from attnc.lang import inf, softmax, where


def attention_and_largest(q, k, v, at):
    scores = where(at.visible, at.score((q @ k.T) * at.scale), -inf)
    return softmax(scores) @ v, scores.max(-1, keepdims=True)


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 200, 2, 64)).astype(np.float16)
    out, largest = attnc.attention(q, k, v, mask=attnc.masks.causal(), program=attention_and_largest)
    print("Each head's largest score is", largest.max(axis=(0, 1, 3)).round(2))
