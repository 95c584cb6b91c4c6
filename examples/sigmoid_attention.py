"""Sigmoid attention: a variant with no softmax, written in attnc.lang. Needs no GPU."""

from typing import Any

import ml_dtypes
import numpy as np

import attnc
from attnc.lang import log, program, sigmoid, where


@program
def sigmoid_attention(q: Any, k: Any, v: Any, at: Any) -> Any:
    # Nothing normalizes the weights, so the bias keeps their sum near 1.
    scores = at.score((q @ k.T) * at.scale) - log(at.kv_len)
    return where(at.visible, sigmoid(scores), 0.0) @ v


def causal_in_float64(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    q, k, v = (x.astype(np.float64).swapaxes(1, 2) for x in (q, k, v))
    scores = q @ k.mT / np.sqrt(q.shape[-1]) - np.log(k.shape[-2])
    return (np.tril(1 / (1 + np.exp(-scores))) @ v).swapaxes(1, 2)


def main() -> None:
    mask = attnc.masks.causal()
    spec = attnc.Attention(q_heads=2, kv_heads=2, head_dim=64, mask=mask, program=sigmoid_attention)
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 200, 2, 64)).astype(ml_dtypes.bfloat16)
    expected = causal_in_float64(q, k, v)
    for target in ("sm_100a", "sm_90a"):
        out = attnc.compile(spec, target=target)(q, k, v)
        error, largest = np.abs(out.astype(np.float64) - expected).max(), np.abs(expected).max()
        print(f"{target}, simulated: largest error {error:.2e}, in outputs up to {largest:.2f}")
        if not error <= largest * 2**-6:
            raise SystemExit("That is more than BF16 rounding explains.")


if __name__ == "__main__":
    main()
