"""Time causal attention in the simulator, on one core, at two sizes.

usage: python benchmarks/simulator_speed.py
"""

import os
import time

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
from ml_dtypes import bfloat16

import attnc
from attnc.runtime.simulation import simulating

TOKENS, DEPTH, REPEATS = 512, 128, 3


def measure(target: str, batch: int, heads: int = 2) -> tuple[float, int]:
    """The best time of a few calls, which leaves out compilation, and the instructions of one."""
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((batch, TOKENS, heads, DEPTH)).astype(bfloat16) for _ in range(3))
    seconds = []
    for _ in range(REPEATS):
        with simulating(progress=False) as results:
            start = time.process_time()
            attnc.attention(q, k, v, mask=attnc.masks.causal(), target=target)
            seconds.append(time.process_time() - start)
    return min(seconds), sum(result.instructions for result in results)


def main() -> None:
    print("| Target | Batch | Warp instructions | CPU seconds |\n|---|---|---|---|")
    for target in ("sm_100a", "sm_90a"):
        for batch in (1, 10):
            seconds, instructions = measure(target, batch)
            print(f"| `{target}` | {batch} | {instructions:,} | {seconds:.2f} |")


if __name__ == "__main__":
    main()
