"""Writes a page whole or not at all, and never over a file of the user's own."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from attnc.errors import ArgumentError

OPENING = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="attnc explain">
"""


def checked(path: Path) -> Path:
    try:
        if not path.parent.is_dir():
            raise ArgumentError(f"--html: there is no folder {path.parent}; make it, or choose another")
        if path.exists() and not (path.is_file() and _may_be_replaced(path)):
            raise ArgumentError(
                f"--html: {path} exists, and is no page of attnc's; remove it, or choose another name"
            )
    except OSError as error:
        raise _refusal(path, error) from None
    return path


def _may_be_replaced(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(OPENING)) in (b"", OPENING.encode())


def write(path: Path, page: str) -> None:
    target = path.resolve()  # a link keeps pointing at the page
    partial = target.with_name(f".attnc-{os.urandom(4).hex()}.partial")
    try:
        partial.write_bytes(page.encode(errors="replace"))
        partial.replace(target)
    except OSError as error:
        raise _refusal(path, error) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _refusal(path: Path, error: OSError) -> ArgumentError:
    return ArgumentError(f"--html: cannot write {path} ({error.strerror}); choose another name")
