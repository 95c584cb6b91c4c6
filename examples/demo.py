"""Compile a masked attention to an sm_100a cubin, and run it on the CPU. Needs no GPU."""

import time

import ml_dtypes
import numpy as np

import attnc

TOKENS, Q_HEADS, KV_HEADS, DEPTH, WINDOW = 384, 2, 1, 128, 200


def recent(b: int, h: int, q_idx: np.ndarray, kv_idx: np.ndarray) -> np.ndarray:
    """A causal sliding window."""
    return (kv_idx <= q_idx) & (kv_idx >= q_idx - WINDOW)


def in_float64(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    q, k, v = (x.astype(np.float64).swapaxes(1, 2) for x in (q, k, v))
    positions = np.arange(TOKENS)
    scores = np.where(recent(0, 0, positions[:, None], positions), q @ k.mT / np.sqrt(DEPTH), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(1, 2)


def main() -> None:
    start = time.perf_counter()
    spec = attnc.Attention(q_heads=Q_HEADS, kv_heads=KV_HEADS, head_dim=DEPTH, mask=recent)
    kernel = attnc.compile(spec, target="sm_100a")
    print(f"A causal window of {WINDOW} keys, at depth {DEPTH}, for sm_100a")
    print(f"{len(kernel.cubin):,} bytes of cubin, ready in {time.perf_counter() - start:.1f} s\n")
    print(kernel.report)

    random = np.random.default_rng(0)
    shapes = [(1, TOKENS, heads, DEPTH) for heads in (Q_HEADS, KV_HEADS, KV_HEADS)]
    q, k, v = (random.standard_normal(shape).astype(ml_dtypes.bfloat16) for shape in shapes)
    start = time.perf_counter()
    out = kernel(q, k, v)  # host arrays run the kernel's PTX in the simulator
    print(f"\nSimulated {TOKENS} tokens of {Q_HEADS} heads on the CPU in {time.perf_counter() - start:.1f} s")

    expected = in_float64(q, k, v)
    error, largest = np.abs(out.astype(np.float64) - expected).max(), np.abs(expected).max()
    print(f"Largest error against float64: {error:.2e}, in outputs up to {largest:.2f}")
    if not error <= largest * 2**-7:
        raise SystemExit("That is more than BF16 rounding explains.")


if __name__ == "__main__":
    main()
