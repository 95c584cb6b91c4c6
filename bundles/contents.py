"""What a bundle holds, apart from how it is stored."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from attnc.compiler.compiled import Compiled
from attnc.compiler.lang.tracing import Trace
from attnc.runtime.plan import Formula
from attnc.runtime.signature import Signature


class StoredEntry(NamedTuple):
    name: str
    flags: tuple[bool, ...]  # it serves the calls for which the rules give these
    compiled: Compiled


@dataclass(frozen=True)
class Build:
    """A kernel for one target."""

    rules: dict[str, Formula]
    entries: tuple[StoredEntry, ...]  # the main one first


@dataclass(frozen=True)
class Bundle:
    name: str
    signature: Signature
    cache_format: str | None  # an MLA decode has one
    trace: Trace  # names the tables, and lets calls on the host check the indices into them
    builds: dict[str, Build]  # by target, the newest GPU first
    backward: Bundle | None = None  # all the gradients. Only its signature and its builds are its own
