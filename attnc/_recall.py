"""Remembers the kernels of a one-call form, by its arguments' layouts and by what its functions trace to."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from attnc.compiler.graph import fingerprint
from attnc.compiler.lang.sources import given_shape, tables_given
from attnc.compiler.lang.tracing import Trace, is_self_contained
from attnc.compiler.targets import Target

from ._spec import check_function

_REMEMBERED = 256


class Form(NamedTuple):
    """What a call's arguments say of its kernel, the functions aside."""

    fields: dict[str, Any]
    target: Target
    key: Hashable


class Recall:
    def __init__(self, spec: type, trace: Callable[[Any], Trace], entries: type, kernel: type) -> None:
        self._spec_type, self._trace, self._entries_type, self._kernel_type = spec, trace, entries, kernel
        self.forms: dict[Hashable, Form] = {}  # by the layouts of the arrays, and the options
        self._entries: dict[Hashable, Any] = {}  # by what was traced
        self._kernels: dict[Hashable, Any] = {}  # by the functions themselves, when they need no second trace

    def new_form(self, key: Hashable, fields: dict[str, Any], target: Target) -> Form:
        form = Form(fields, target, (target.name, *fields.values()))
        if key is not None:
            _remember(self.forms, key, form)
        return form

    def kernel_for(self, form: Form, tables: Any, **functions: Any) -> Any:
        """`functions` are the spec's mask and score, and any program."""
        fields, target, shapes = form
        identity = (shapes, *map(id, functions.values()))
        # A remembered kernel keeps its functions alive, so their ids cannot pass to others.
        if known := self._kernels.get(identity):
            kernel, rows = known[:2]
            if not rows or all(given_shape(tables, row.name)[-1:] == (row.row_length,) for row in rows):
                return kernel
        for name, function in functions.items():
            check_function(name, function)
        spec = self._spec_type(**fields, **functions)
        with tables_given(tables):
            trace = self._trace(spec)
        sources = tuple(
            (source.label, source.size_of_axis, source.row_length, source.by_rows)
            for source in trace.sources.values()
        )
        key = (shapes, fingerprint(*trace.outputs, *trace.softmaxes), sources)
        entries = self._entries.get(key)
        if entries is None:
            entries = self._entries_type(spec, trace, target, None)
            _remember(self._entries, key, entries)
        kernel = self._kernel_type(entries, trace)
        # Any other function is traced at every call, as what it captured may have changed.
        if all(map(is_self_contained, functions.values())):
            rows = [source for source in trace.sources.values() if source.row_length is not None]
            _remember(self._kernels, identity, (kernel, rows, functions))
        return kernel


def _remember(memory: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(memory) >= _REMEMBERED:
        memory.clear()
    memory[key] = value
