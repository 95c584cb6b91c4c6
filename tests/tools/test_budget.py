from types import SimpleNamespace

import pytest

from attnc.compiler import cache

from ..budget import KernelBudget


@pytest.mark.parametrize(("kernels", "status"), [(2, pytest.ExitCode.OK), (3, pytest.ExitCode.TESTS_FAILED)])
def test_a_run_fails_past_its_budget(tmp_path, kernels, status):
    for number in range(kernels):
        cache._path(str(number), tmp_path).touch()
    session = SimpleNamespace(exitstatus=pytest.ExitCode.OK)
    KernelBudget(tmp_path, most=2).pytest_sessionfinish(session)
    assert session.exitstatus == status
