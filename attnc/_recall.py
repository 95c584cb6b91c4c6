"""Remembers the kernels of a one-call form, by its arguments' layouts and by what its functions captured."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from attnc.compiler.graph import fingerprint
from attnc.compiler.lang.sources import Source, given_shape, tables_given
from attnc.compiler.lang.tracing import Trace, is_self_contained
from attnc.compiler.targets import Target

from ._captures import captures, is_unchanged, watching_tensors
from ._spec import check_function

_REMEMBERED = 256


class Form(NamedTuple):
    """What a call's arguments say of its kernel, the functions aside."""

    fields: dict[str, Any]
    target: Target
    key: Hashable


class _Known(NamedTuple):
    """A kernel whose functions need no second trace. It keeps none of their arrays alive."""

    kernel: Any
    captured: list[tuple[str, int]]  # each source that has an array, and which of the captured ones it is
    rows: list[tuple[Source, int | None]]  # the same for those whose last axis is compiled in
    functions: Any  # kept so that their ids cannot pass to others, if it is known by those

    def for_call(self, arrays: Sequence[Any], tables: Any) -> Any:
        for source, number in self.rows:
            shape = given_shape(tables, source.name) if number is None else arrays[number].shape
            if tuple(shape[-1:]) != (source.row_length,):
                return None
        if not self.captured:
            return self.kernel
        return self.kernel._reading({name: arrays[number] for name, number in self.captured})


class Recall:
    def __init__(self, spec: type, trace: Callable[[Any], Trace], entries: type, kernel: type) -> None:
        self._spec_type, self._trace, self._entries_type, self._kernel_type = spec, trace, entries, kernel
        self.forms: dict[Hashable, Form] = {}  # by the layouts of the arrays, and the options
        self._entries: dict[Hashable, Any] = {}  # by what was traced
        self._kernels: dict[Hashable, _Known] = {}  # by the functions' ids, or by what they captured

    def new_form(self, key: Hashable, fields: dict[str, Any], target: Target) -> Form:
        form = Form(fields, target, (target.name, *fields.values()))
        if key is not None:
            _remember(self.forms, key, form)
        return form

    def kernel_for(self, form: Form, tables: Any, **functions: Any) -> Any:
        """`functions` are the spec's mask and score, and any program."""
        identity = (form.key, *map(id, functions.values()))
        if (known := self._kernels.get(identity)) and (kernel := known.for_call((), tables)):
            return kernel
        before = captures(*functions.values())
        known = self._kernels.get((form.key, before.key)) if before else None
        if before and known and (kernel := known.for_call(before.arrays, tables)):
            return kernel
        for name, function in functions.items():
            check_function(name, function)
        spec = self._spec_type(**form.fields, **functions)
        with tables_given(tables), watching_tensors() as computed:
            trace = self._trace(spec)
        entries = self._entries_for(form, spec, trace)
        if all(map(is_self_contained, functions.values())):
            self._keep(identity, entries, trace, (), functions)
        elif before and not computed and is_unchanged(before, captures(*functions.values())):
            self._keep((form.key, before.key), entries, trace, before.arrays, None)
        return self._kernel_type(entries, trace)

    def _entries_for(self, form: Form, spec: Any, trace: Trace) -> Any:
        sources = tuple(
            (source.label, source.size_of_axis, source.row_length, source.by_rows)
            for source in trace.sources.values()
        )
        key = (form.key, fingerprint(*trace.outputs, *trace.softmaxes), sources)
        entries = self._entries.get(key)
        if entries is None:
            entries = self._entries_type(spec, trace, form.target, None)
            _remember(self._entries, key, entries)
        return entries

    def _keep(self, key: Hashable, entries: Any, trace: Trace, arrays: Sequence[Any], functions: Any) -> None:
        numbers = {id(array): number for number, array in enumerate(arrays)}
        held = {name: id(each.array) for name, each in trace.sources.items() if each.array is not None}
        if functions:  # whatever they hold is theirs for good
            held = {}
        elif not numbers.keys() >= set(held.values()):  # tracing made an array, from who knows what
            return
        sources = trace.sources | {name: replace(trace.sources[name], array=None) for name in held}
        rows = [
            (source, numbers[held[name]] if name in held else None)
            for name, source in sources.items()
            if source.row_length is not None
        ]
        kernel = self._kernel_type(entries, replace(trace, sources=sources))
        captured = [(name, numbers[array]) for name, array in held.items()]
        _remember(self._kernels, key, _Known(kernel, captured, rows, functions))


def _remember(memory: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(memory) >= _REMEMBERED:
        memory.clear()
    memory[key] = value
