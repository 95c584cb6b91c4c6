"""Threads and forks. A child has only the thread that forked it, so nobody there frees another's lock."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Result = TypeVar("_Result")


class ForkSafeLock:
    """A re-entrant lock that is free in a forked child. It lives as long as the process.

    A fork first waits for the holder, so that the child inherits no half-imported module and no open pipe.
    The wait is bounded, as the holder might be waiting for the thread that forks.
    """

    def __init__(self, patience: float = 10.0) -> None:
        self.patience = patience  # in seconds
        self._lock, self._thread = threading.RLock(), threading.local()
        os.register_at_fork(before=self._wait, after_in_parent=self._resume, after_in_child=self._renew)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def _wait(self) -> None:
        self._thread.holds_for_fork = self._lock.acquire(timeout=self.patience)

    def _resume(self) -> None:
        if vars(self._thread).pop("holds_for_fork", False):
            self._lock.release()

    def _renew(self) -> None:
        if vars(self._thread).pop("holds_for_fork", False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


class lazy_property(Generic[_Result]):
    """`functools.cached_property` without the lock that it takes in Python 3.11."""

    def __init__(self, compute: Callable[[Any], _Result]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> _Result:
        if instance is None:
            return self  # type: ignore[return-value]
        result = vars(instance)[self._compute.__name__] = self._compute(instance)
        return result
