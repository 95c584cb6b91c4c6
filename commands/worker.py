"""An object in a process of its own, which is started again after a crash or a hang."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any

from attnc.errors import DeviceError, Error

SECONDS_TO_START = 900.0  # it may import PyTorch, fill gigabytes and compute a reference


class CallFailed(DeviceError):
    """The call raised an exception, killed its process or did not return."""


class Worker:
    def __init__(
        self, make: Callable[..., Any], *arguments: Any, environment: Mapping[str, str] = {}
    ) -> None:
        self._making, self._environment = (make, arguments), {**os.environ, **environment}
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def start(self) -> None:
        """Make the object, if there is none. A failure here is not a call's, so it is no CallFailed."""
        if self._running is not None:
            return
        ours, theirs = Pipe()
        # -P: a folder named attnc in the working directory must not hide the installed package.
        code = f"from {__name__} import serve; serve({theirs.fileno()})"
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                env=self._environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
            )
        self._running = process, ours
        try:
            self._ask(self._making, SECONDS_TO_START)
        except CallFailed as failure:
            raise Error(str(failure)) from None

    def call(self, method: str, *arguments: Any, seconds: float) -> Any:
        self.start()
        return self._ask((method, arguments), seconds)

    def _ask(self, request: tuple[Any, tuple[Any, ...]], seconds: float) -> Any:
        assert self._running is not None
        process, connection = self._running
        try:
            connection.send(request)
            if connection.poll(seconds):
                failure, result = connection.recv()
            else:
                failure = f"there was no result after {seconds:.0f} s"
        except (EOFError, OSError):
            failure = f"its process died with status {process.wait()}"
        if failure:
            self.close()  # a CUDA context never recovers from a fault
            raise CallFailed(failure)
        return result

    def close(self) -> None:
        if self._running is not None:
            (process, connection), self._running = self._running, None
            process.kill()
            process.wait()
            connection.close()


def serve(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent reports an interruption
    connection, served = Connection(descriptor), None
    while True:
        try:
            what, arguments = connection.recv()
        except EOFError:
            return
        try:
            if served is None:
                served, result = what(*arguments), None
            else:
                result = getattr(served, what)(*arguments)
        except Exception as error:
            connection.send(
                (str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}", None)
            )
        else:
            connection.send((None, result))
