"""Compiles every entry of some kernels, in several processes, and writes their bundles."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from attnc.bundles import c_source, folder, manifest
from attnc.bundles.c_text import prefix
from attnc.bundles.contents import Build, Bundle
from attnc.compiler import cache
from attnc.compiler.cache import compiling
from attnc.compiler.compiled import Compiled
from attnc.compiler.graph import Node, in_order
from attnc.compiler.lang.lines import diagnostic
from attnc.compiler.lang.tracing import Trace
from attnc.compiler.targets import find_target

from ._entries import Entries
from ._entry_set import AnyInputs, EntrySet
from ._mla_spec import LatentEntries, MLADecode, trace_mla
from ._spec import Attention, trace_spec
from .errors import ArgumentError, CompileError, Error


class _Order(NamedTuple):
    """A bundle to be made."""

    name: str
    path: Path
    trace: Trace
    entry_sets: Sequence[EntrySet]  # one for each target

    @property
    def backward_sets(self) -> list[EntrySet]:
        return [entries.backward() for entries in self.entry_sets if entries.has_backward]


def save(entries: EntrySet, trace: Trace, destination: object) -> None:
    path = folder.as_path(destination)
    # More processes would each import the caller's script, which may not expect that.
    _fulfil([_Order(os.path.basename(os.path.abspath(path)), path, trace, [entries])], jobs=1, hide_bar=None)


def build(
    specs: Mapping[str, Attention | MLADecode], targets: Sequence[str], destination: object, jobs: int
) -> list[tuple[Path, Bundle]]:
    root, wanted = folder.as_path(destination), {find_target(name) for name in targets}
    newest_first = sorted(wanted, key=lambda target: target.capability, reverse=True)
    _check_names(list(specs))
    orders = []
    for name, spec in specs.items():
        with _about(name):
            if isinstance(spec, MLADecode):
                trace = trace_mla(spec)
                sets: list[Entries] = [LatentEntries(spec, trace, target, None) for target in newest_first]
            else:
                trace = trace_spec(spec)
                sets = [Entries(spec, trace, target, None) for target in newest_first]
        orders.append(_Order(name, root / name, trace, sets))
    return _fulfil(orders, jobs, hide_bar=False)


@contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"{subject}: {error}") from error


def _check_names(names: list[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if not name.isidentifier():
            raise ArgumentError(
                f"a spec is named {name!r}, which cannot name a folder; use a Python identifier"
            )
        if (other := seen.setdefault(prefix(name), name)) != name:
            raise ArgumentError(f"{other} and {name} would have the same name in C; rename one of them")


def _check_tables(trace: Trace) -> None:
    for node in in_order(*trace.outputs):
        source = trace.sources.get(node.attrs["array"]) if node.op in ("lookup", "row") else None
        if source is not None and source.array is not None:
            raise ArgumentError(
                diagnostic(
                    node.line,
                    f"a function reads a captured array, {source.dtype}{list(source.array.shape)}, "
                    "and a bundle stores no arrays",
                    f'use attnc.table(name="...", dtype="{source.dtype}", ndim={source.ndim}) in its place, '
                    "and give the array at each call in tables=",
                )
            )
        if source is not None:
            c_source.check_table(source)


def _fulfil(orders: Sequence[_Order], jobs: int, hide_bar: bool | None) -> list[tuple[Path, Bundle]]:
    work: dict[str, tuple[str, AnyInputs]] = {}  # by cache key
    for order in orders:
        folder.check_destination(order.path)
        with _about(order.name):
            _check_tables(order.trace)
            # The backward entries take longest, so they start first.
            for inputs in (
                x for each in (*order.backward_sets, *order.entry_sets) for x in each.pipeline_inputs()
            ):
                work.setdefault(_key(inputs), (f"{order.name} for {inputs[1].name}", inputs))
    compiled = {key: found for key in work if (found := cache.load(key))}
    if missing := [item for key, item in work.items() if key not in compiled]:
        results = _compile_all(missing, jobs)
        compiled.update(iter(tqdm(results, "compiling", len(missing), unit="entry", disable=hide_bar)))
    bundles = [(order.path, _bundle(order, compiled)) for order in orders]
    for path, bundle in bundles:
        data, files = manifest.encode(bundle)
        folder.write(path, data, files | c_source.files(bundle))
    return bundles


def _bundle(order: _Order, compiled: Mapping[str, Compiled]) -> Bundle:
    def of(sets: Sequence[EntrySet], backward: Bundle | None = None) -> Bundle:
        builds: dict[str, Build] = {}
        for entries in sets:
            builds |= entries.builds(lambda inputs: compiled[_key(inputs)])
        return Bundle(order.name, sets[0].signature, sets[0].cache_format, order.trace, builds, backward)

    return of(order.entry_sets, of(order.backward_sets) if order.backward_sets else None)


def _key(inputs: AnyInputs) -> str:
    return cache.cache_key(*inputs) if len(inputs) == 3 else cache.chain_key(*inputs)


def _compile(subject: str, inputs: AnyInputs) -> tuple[str, Compiled]:
    """The result is handed back, because the cache may not be writable."""
    with _about(subject), compiling:
        compiled = (
            cache.load_or_compile(*inputs) if len(inputs) == 3 else cache.load_or_compile_chain(*inputs)
        )
    return _key(inputs), compiled


def _compile_sent(nodes: list[Node], subject: str, inputs: AnyInputs) -> tuple[str, Compiled]:
    """With each node sent after its arguments, pickle does not recurse to a long function's depth."""
    return _compile(subject, inputs)


def _compile_all(work: list[tuple[str, AnyInputs]], jobs: int) -> Iterator[tuple[str, Compiled]]:
    if min(jobs, len(work)) == 1:
        yield from (_compile(*item) for item in work)
        return
    # Not forked: a file of specs may have started threads or CUDA.
    context = multiprocessing.get_context("spawn")
    ignore_interrupts = (signal.SIGINT, signal.SIG_IGN)
    pool = ProcessPoolExecutor(min(jobs, len(work)), context, signal.signal, ignore_interrupts)
    try:
        sent = [pool.submit(_compile_sent, item[1][0].nodes, *item) for item in work]
        for done in as_completed(sent):
            yield done.result()
    except BrokenProcessPool as error:
        raise CompileError("a compiling process died, perhaps for lack of memory; lower --jobs") from error
    finally:
        pool.shutdown(cancel_futures=True)
