"""What an option is, and how a seed gives each one its value."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple, TypeVar

from attnc.errors import ArgumentError

Hook = Callable[..., Any]
_Value = TypeVar("_Value")


class Seed(NamedTuple):
    spec: int
    call: int | None = None

    def __str__(self) -> str:
        return str(self.spec) if self.call is None else f"{self.spec}.{self.call}"

    @classmethod
    def parse(cls, text: str) -> Seed:
        if not re.fullmatch(r"\d{1,18}(\.\d{1,18})?", text):
            raise ArgumentError(f"the seed is {text!r}; give one as a failure prints it, such as 1234.5")
        return cls(*map(int, text.split(".")))


@dataclass
class Option:
    """A field of a scenario or of a spec takes the value of the option that has its name.

    Any other effect is a hook, `hook(call, value)`, which runs if the value is not None or False.
    """

    choose: Callable[[Draw, Random], Any]
    is_compiled: bool
    alter: Hook | None = None
    apply: Hook | None = None

    def alters(self, hook: Hook) -> Hook:
        """The hook edits `call.problem`, which the reference gets too."""
        self.alter = hook
        return hook

    def applies(self, hook: Hook) -> Hook:
        """The hook edits `call.arguments`, which must not change the result. If it yields, it goes on after
        the call, to check `call.result`.
        """
        self.apply = hook
        return hook


OPTIONS: dict[str, Option] = {}  # hooks run in this order


def spec_option(choose: Callable[[Draw, Random], Any]) -> Option:
    """It has one value for all of a spec's calls, so that they share their kernels."""
    return OPTIONS.setdefault(choose.__name__, Option(choose, is_compiled=True))


def call_option(choose: Callable[[Draw, Random], Any]) -> Option:
    return OPTIONS.setdefault(choose.__name__, Option(choose, is_compiled=False))


class Draw:
    """Each option's value, as an attribute.

    Every option has a generator of its own, so a new one leaves the others' values as they were.
    """

    def __init__(self, seed: Seed, **fixed: Any) -> None:
        self._seed = seed
        self._of_spec = self if seed.call is None else Draw(Seed(seed.spec), **fixed)
        vars(self).update(fixed)

    def __getattr__(self, name: str) -> Any:
        if name not in OPTIONS:
            raise AttributeError(name)
        option = OPTIONS[name]
        if self._of_spec is self:
            assert option.is_compiled, f"a spec's options must not depend on the call's {name}"
        elif option.is_compiled:
            return getattr(self._of_spec, name)
        value = vars(self)[name] = option.choose(self, Random(f"{name} {self._seed}"))
        return value

    def values(self, compiled: bool) -> dict[str, Any]:
        """Return the spec's options or the call's, but for those that are off."""
        found = {name: getattr(self, name) for name, each in OPTIONS.items() if each.is_compiled == compiled}
        return {name: value for name, value in found.items() if value is not None and value is not False}


def pick(random: Random, weights: Mapping[_Value, float]) -> _Value:
    return random.choices(list(weights), list(weights.values()))[0]


def sometimes(random: Random, chance: float, *values: _Value) -> _Value | None:
    return random.choice(values) if random.random() < chance else None
