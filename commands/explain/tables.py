"""The contents of the tables that a mask reads."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from attnc.compiler.lang.sources import Source
from attnc.errors import ArgumentError


class Tables:
    """Reads a lookup's array, and remembers which were needed."""

    def __init__(self, sources: Mapping[str, Source], named: Mapping[str, Any]) -> None:
        for source in sources.values():
            array = named.get(source.name or "")
            if array is not None and (array.ndim != source.ndim or array.dtype.kind not in "biuf"):
                raise ArgumentError(
                    f"--tables has {source.name!r} as a {array.ndim}-d array of {array.dtype}; "
                    f"give a {source.ndim}-d array of {source.dtype}"
                )
        self._sources, self._named = sources, named
        self.shapes: dict[str, tuple[int, ...]] = {}

    def __call__(self, lookup: str) -> Any:
        source = self._sources.get(lookup)
        if source is None:
            raise ArgumentError(f"the mask reads {lookup}, which only a call gives")
        array = source.array if source.name is None else self._named.get(source.name)
        if array is None:
            raise ArgumentError(f"the mask reads the table {source.name!r}; give it with --tables FILE.npz")
        source.check_row_length(array.shape)
        if source.size_of_axis is not None:
            return np.asarray(array.shape[source.size_of_axis])
        self.shapes[lookup] = tuple(array.shape)
        # Every framework has tolist, on every device and for every type.
        return array if isinstance(array, np.ndarray) else np.asarray(array.tolist())


def load_tables(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return {name: np.asarray(archive[name]) for name in archive}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or error
        raise ArgumentError(
            f"--tables: cannot read {path} ({reason}); give a file from numpy.savez"
        ) from None
