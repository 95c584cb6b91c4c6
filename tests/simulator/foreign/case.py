"""A kernel with its inputs and its expected outputs."""

from dataclasses import dataclass, field

import numpy as np

from attnc.simulator import Memory, launch


def random_array(shape, dtype, seed):
    return aligned(np.random.default_rng(seed).standard_normal(shape).astype(dtype))


def output_array(shape, dtype):
    return aligned(np.zeros(shape, dtype))


def aligned(array, alignment=128):
    storage = np.zeros(array.nbytes + alignment, np.uint8)
    copy = storage[-storage.ctypes.data % alignment :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def attention_reference(q, k, v, scale, causal):
    """Float64 attention over the last two axes, with a bottom-right causal mask."""
    q, k, v = (array.astype(np.float64) for array in (q, k, v))
    scores = q @ k.swapaxes(-1, -2) * scale
    if causal:
        queries, keys = scores.shape[-2:]
        scores = np.where(np.tri(queries, keys, keys - queries, dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


@dataclass
class Case:
    ptx: str
    entry: str
    memory: Memory
    launch_options: dict
    output: np.ndarray = field(default=None)
    expected: np.ndarray = field(default=None)
    # As a share of the largest expected value.
    tolerance: float = 1e-5
    start: np.ndarray | float = np.nan  # the output before a launch

    def expecting(self, output, expected, tolerance=1e-5, start=np.nan):
        self.output, self.expected, self.tolerance, self.start = output, expected, tolerance, start
        return self

    def run(self, ptx=None, **options):
        """Launch the kernel, or a variant of its PTX, and check the output."""
        self.output[...] = self.start
        result = launch(ptx or self.ptx, self.entry, memory=self.memory, **{**self.launch_options, **options})
        limit = self.tolerance * np.nanmax(np.abs(self.expected))
        np.testing.assert_allclose(self.output.astype(np.float64), self.expected, rtol=0, atol=limit)
        return result
