"""The files of the on-disk cache.

A file is renamed into place when complete, and checksummed with its name. Whatever goes wrong with one, it
counts as absent, and its contents are computed again.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from collections.abc import Callable
from pathlib import Path

_MAGIC = b"attnc kernel 1\n"
_DIGEST_BYTES = hashlib.sha256().digest_size
_SECONDS_UNTIL_ABANDONED = 3600


def cache_folder() -> Path:
    if folder := os.environ.get("ATTNC_CACHE_DIR"):
        return Path(os.path.expanduser(folder))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "attnc")


def _header(path: Path, payload: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(path.name.encode() + payload).digest()


def read(path: Path) -> bytes | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    payload = data[len(_MAGIC) + _DIGEST_BYTES :]
    return payload if data.startswith(_header(path, payload)) else None


def write(path: Path, payload: bytes) -> None:
    partial = path.with_suffix(f".{os.urandom(8).hex()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_header(path, payload) + payload)
        partial.replace(path)
        for leftover in path.parent.glob("*.partial"):
            if time.time() - leftover.stat().st_mtime > _SECONDS_UNTIL_ABANDONED:
                leftover.unlink()
    except OSError:  # a read-only or full disk costs only the next process's time
        with contextlib.suppress(OSError):
            partial.unlink()


def remembered(tool: str, version: str, source: bytes, run: Callable[[], bytes]) -> bytes:
    """Return what a tool makes of `source`. Unlike a kernel's file, this outlives edits to the compiler."""
    path = cache_folder() / tool / hashlib.sha256(version.encode() + b"\0" + source).hexdigest()
    output = read(path)
    if output is None:
        write(path, output := run())
    return output
