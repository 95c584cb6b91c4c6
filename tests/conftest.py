"""The back ends that numerical tests run on, the shared kernel cache, and the sampling of large matrices."""

import os
import random
import shutil
import tempfile
from collections import defaultdict

import pytest

from .budget import KernelBudget

EVERYWHERE = ("sm_100a", "sm_90a")
SIMULATED = (*EVERYWHERE, "sm_80")  # tests marked `on_sm_80` run on the last
SEED = int(os.environ.get("ATTNC_TEST_SEED", "0"))


def pytest_configure(config):
    # Workers inherit these. They already fill the cores, and they share one GPU.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ["ATTNC_TUNING_DIR"] = "off"  # the user's tuned schedules must not stand in for the defaults
    if "ATTNC_CACHE_DIR" not in os.environ:
        cache = os.environ["ATTNC_CACHE_DIR"] = tempfile.mkdtemp(prefix="attnc-test-cache-")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
        if config.option.markexpr == "not slow" and not os.path.exists("/dev/nvidiactl"):
            config.pluginmanager.register(KernelBudget(cache))  # a GPU's tests are not sampled


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `sample(n)`, each simulated target keeps n cases of its own. The rest are slow.

    Under `sample(n, divided=True)`, the two main targets also divide the rest between them.
    """
    matrices, dropped = defaultdict(list), set()
    for item in items:
        if item.get_closest_marker("sample") and item.callspec.params["backend"] in SIMULATED:
            matrices[item.nodeid.partition("[")[0], item.callspec.params["backend"]].append(item)
    for (test, target), cases in matrices.items():
        sample = cases[0].get_closest_marker("sample")
        (count,) = sample.args
        random.Random(f"{SEED} {test}").shuffle(cases)
        first = SIMULATED.index(target) * count
        for position, item in enumerate(cases):
            if (position - first) % len(cases) >= count:
                item.add_marker(pytest.mark.slow)
                if sample.kwargs.get("divided") and (
                    position < 2 * count or EVERYWHERE[position % 2] != target
                ):
                    dropped.add(item)
    items[:] = [item for item in items if item not in dropped]
    _alternate_targets(items)


def _alternate_targets(items):
    """Under `either_target`, each case that is left runs on one main target, and is slow on the other."""
    tests = defaultdict(list)
    for item in items:
        target = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        marks = {mark.name for mark in item.iter_markers()}
        if target in EVERYWHERE and "either_target" in marks and "slow" not in marks:
            tests[item.nodeid.partition("[")[0], target].append(item)
    for (test, target), cases in tests.items():
        if any((test, each) not in tests for each in EVERYWHERE):
            continue
        first = random.Random(f"{SEED} {test}").randrange(2) + EVERYWHERE.index(target)
        for item in cases[first % 2 :: 2]:
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from .support.backends import why_no_gpu

        if reason := why_no_gpu():
            pytest.skip(reason)


@pytest.fixture(params=[*EVERYWHERE, pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    """Each simulated target, then the GPU."""
    from .support.backends import Gpu, Simulator

    if request.param.startswith("gpu"):
        gpu = Gpu(target=request.param.partition("-")[2] or None)
        if not gpu.can_run:
            pytest.skip(f"{gpu.target} is for another GPU")
        return gpu
    return Simulator(request.param, seed=random.Random(f"{SEED} {request.node.name}").getrandbits(30))


@pytest.fixture
def gpu():
    """For tests marked `gpu`."""
    from .support.backends import Gpu

    return Gpu()


@pytest.fixture
def random_for():
    """Make the generator of a property test's numbered draw."""
    return lambda draw: random.Random(f"{SEED} {draw}")
