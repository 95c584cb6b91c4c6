"""A limit on the distinct kernels of `make test`, as compiling them from cold is a third of its time."""

from pathlib import Path

import pytest

MOST_KERNELS = 333  # about two seconds each


class KernelBudget:
    """A plugin for a run whose kernel cache, which its workers and their children share, started empty."""

    def __init__(self, cache, most=MOST_KERNELS):
        self.cache, self.most = Path(cache), most

    @property
    def count(self):
        return len(list(self.cache.glob("*.kernel")))

    def pytest_sessionfinish(self, session):
        if self.count > self.most and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        line, is_over = f"compiled {self.count} kernels, of a budget of {self.most}", self.count > self.most
        remedy = "; reuse kernels that other tests compile, or mark tests `slow` or `either_target`"
        terminalreporter.write_line(line + remedy * is_over, red=is_over)
