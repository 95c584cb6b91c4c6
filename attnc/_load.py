"""`attnc.load`: a kernel from a bundle. It needs no compiler, and chooses entries by the bundle's rules."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

from attnc.bundles import folder as folders
from attnc.bundles import known_faults, manifest
from attnc.bundles.contents import Build, Bundle
from attnc.compiler.compiled import Compiled
from attnc.compiler.targets import TARGETS, Target, find_target
from attnc.runtime.arrays import HOST
from attnc.runtime.call import Call
from attnc.runtime.choice import Choice
from attnc.runtime.driver import open_gpu
from attnc.runtime.entry import Entry
from attnc.runtime.formulas import Names

from ._entry_set import AnyInputs, EntrySet
from ._kernel import Kernel, MLAKernel
from .errors import ArgumentError


class _AnyOf:
    """Several targets as one architecture."""

    def __init__(self, targets: list[Target]) -> None:
        self.targets, self.capability = targets, targets[0].capability
        self.name = " or ".join(target.name for target in targets)

    def runs_on(self, capability: tuple[int, int]) -> bool:
        return any(target.runs_on(capability) for target in self.targets)

    def for_device(self, device: int) -> Target:
        if device == HOST:
            return self.targets[0]
        capability = open_gpu(device).capability
        return next((target for target in self.targets if target.runs_on(capability)), self.targets[0])


class StoredEntries(EntrySet):
    """As a mapping, it has the entries of the first target."""

    def __init__(self, bundle: Bundle, targets: list[str]) -> None:
        self._name = bundle.name
        self._builds = {target: bundle.builds[target] for target in targets}
        self.architecture = _AnyOf([TARGETS[target] for target in targets])
        super().__init__(bundle.signature, bundle.cache_format, self.architecture)
        self._choices = {name: Choice(list(build.rules.values())) for name, build in self._builds.items()}
        self._by_name = {entry.name: entry.compiled for entry in self._builds[targets[0]].entries}
        self._runnable: dict[tuple[str, tuple[bool, ...]], Entry] = {}
        self._backward = StoredEntries(bundle.backward, targets) if bundle.backward else None
        self.has_backward = bundle.backward is not None

    def main_entry(self) -> Compiled:
        return next(iter(self._by_name.values()))

    def backward(self, names: frozenset[str] | None = None) -> EntrySet:
        if self._backward is None:
            raise ArgumentError(
                f"the bundle {self._name} has no backward pass; build it from a spec with backward=True"
            )
        return self._backward

    def pipeline_inputs(self) -> list[AnyInputs]:
        return []

    def builds(self, compiled: Callable[[AnyInputs], Compiled]) -> dict[str, Build]:
        return self._builds

    def _runnable_for(self, call: Call, names: Names) -> Entry:
        target = self.architecture.for_device(call.device)
        build, flags = self._builds[target.name], self._choices[target.name].flags(names)
        if (target.name, flags) not in self._runnable:
            compiled = next((entry.compiled for entry in build.entries if entry.flags == flags), None)
            if compiled is None and names.get("ragged_keys") and not self.signature.axes["query"].starts:
                raise ArgumentError(
                    "cu_seqlens_k was given, but this bundle takes a dense batch; build it with ragged=True"
                )
            if compiled is None:
                needs = ", ".join(f"{rule}={flag}" for rule, flag in zip(build.rules, flags))
                raise ArgumentError(f"this bundle has no entry with {needs}; build it again")
            omissions = known_faults.admit(self._name, compiled.ptx, compiled.cubin)
            entry = Entry(compiled.ptx, compiled.cubin, compiled.plan, self.signature, target, omissions)
            self._runnable[target.name, flags] = entry
        return self._runnable[target.name, flags]

    def __getitem__(self, name: str) -> Compiled:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)


def load(
    folder: str | os.PathLike[str], *, target: str | None = None
) -> Kernel[StoredEntries] | MLAKernel[StoredEntries]:
    """Return the kernel in a bundle. A call uses the target for its GPU, unless `target` names one."""
    path = folders.as_path(folder)
    stored = folders.read(path)
    try:
        bundle = manifest.decode(*stored)
    except ValueError as error:
        raise ArgumentError(
            f"the bundle {path} has a manifest that this attnc cannot use ({error}); "
            "build it again, or upgrade attnc"
        ) from error
    if target is not None and find_target(target).name not in bundle.builds:
        raise ArgumentError(
            f"target is {target}, and the bundle {path} is for {' and '.join(bundle.builds)}; "
            f"build it with --target {target}"
        )
    entries = StoredEntries(bundle, list(bundle.builds) if target is None else [target])
    return (Kernel if bundle.cache_format is None else MLAKernel)(entries, bundle.trace)
