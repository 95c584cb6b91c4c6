"""Q is normalized and rotated in the kernel, so it makes no trip through memory. Needs no GPU."""

import numpy as np

import attnc
from attnc.lang import concat, inf, rsqrt, softmax, where

cosines, sines = (attnc.table(name=name, dtype="f32", ndim=2) for name in ("cos", "sin"))  # by position


def rotated_attention(q, k, v, at):
    q, half = q * rsqrt((q * q).mean(-1, keepdims=True) + 1e-6), q.shape[-1] // 2
    first, second, cos, sin = q[:, :half], q[:, half:], cosines[at.query], sines[at.query]
    q = concat([first * cos - second * sin, second * cos + first * sin])
    return softmax(where(at.visible, at.score((q @ k.T) * at.scale), -inf)) @ v


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 200, 2, 64)).astype(np.float16)
    angles = np.outer(np.arange(200), 10_000 ** -(np.arange(32) / 32)).astype(np.float32)
    options = {"mask": attnc.masks.causal(), "tables": {"cos": np.cos(angles), "sin": np.sin(angles)}}
    out, of_longer = (attnc.attention(x, k, v, program=rotated_attention, **options) for x in (q, 4 * q))
    print("Four times longer queries change the output by", abs(out - of_longer).max())
