"""The simulator and the GPU run the same PTX, so only rounding may separate their results."""

import numpy as np
import pytest

from ..support.backends import Simulator
from ..support.defaults import paired_kernel
from ..support.inputs import dense, latent, sequences

pytestmark = pytest.mark.gpu

PROBLEMS = {
    "causal": lambda: dense(300, 430, depth=128, mask="causal"),
    "fp16": lambda: dense(300, 430, depth=128, dtype="f16"),
    "functions": lambda: dense(200, 330, depth=128, mask="user-documents", score="alibi", sinks=True),
    "softcap": lambda: dense(100, 270, score="softcap"),
    "paged": lambda: {**sequences([1, 1], [300, 17], page_size=16, mask="causal"), "num_splits": 2},
}


def twin_of(gpu):
    """The count of SMs chooses a call's entry, and its splits."""
    twin = Simulator(gpu.target)
    twin.sm_count = gpu.torch.cuda.get_device_properties(gpu.device).multi_processor_count
    return twin


@pytest.mark.parametrize("problem", PROBLEMS)
def test_same_results(gpu, problem):
    arguments = PROBLEMS[problem]()
    assert_close(gpu.check(arguments), twin_of(gpu).check(arguments))


def test_a_pair_that_claims_its_items(gpu):
    """Both have more items than pairs, so both run st.async."""
    kernel, twin = paired_kernel(q_heads=4, kv_heads=2), Simulator(gpu.target)
    arguments = sequences([20] * 40, [40] * 40, heads=4, kv_heads=2, depth=128)
    assert_close(gpu.check(arguments, kernel=kernel), twin.check(arguments, kernel=kernel))


def assert_close(on_gpu, in_simulator):
    (real, real_lse), (simulated, simulated_lse) = on_gpu, in_simulator
    # FP32 sums and approximate functions differ in their last bits. That flips a few 16-bit roundings, so on
    # average the two are far closer to each other than the rounding of the output alone.
    unit = 2.0 ** (-10 if real.dtype == np.float16 else -7)
    real, simulated = real.astype(np.float64), simulated.astype(np.float64)
    differences = np.abs(real - simulated)
    assert differences.mean() <= unit / 8 * np.abs(real).mean()
    assert differences.max() <= 2 * unit * np.abs(real).max()
    np.testing.assert_allclose(real_lse, simulated_lse, rtol=0, atol=1e-3)


def test_fp8_sums_lose_the_same_bits(gpu):
    def enlarge_the_first_column(arguments):
        arguments["q"][..., 0], arguments["kv_cache"][..., 0] = 30, 20

    arguments = latent([300], cache="fp8_native", change=enlarge_the_first_column)
    (_, real), (_, simulated) = gpu.run(arguments), twin_of(gpu).run(arguments)
    np.testing.assert_allclose(real, simulated, rtol=0, atol=1e-3)
