"""One drawn call: its arguments, its run, and the check of its result."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from attnc import Attention, MLADecode, attention, compile, mla_decode, table
from attnc._attention import attention_backward
from attnc._kernel import uncompiled
from attnc._mla import mla_backward
from attnc.compiler.targets import find_target
from attnc.dtypes import dtype_name
from attnc.kernels.latent import find_format

from ...verify.accuracy import PROVE_NOTHING, judge, rounding_error
from ...verify.gradients import learned_tables
from ...verify.latent_scenario import LatentScenario
from ...verify.programs import ROUND_SCORES, ProgramTwins
from ...verify.reference import Expected
from ...verify.scenario import Arguments, Scenario, expected_for, placed
from ...verify.variants import Twins
from .options import OPTIONS, Draw
from .sites import Site

CHECKED_SCORES = 1 << 20
FEWEST_ROWS = 3
_OPTION_OF_FIELD = {"q_heads": "heads", "head_dim": "depth", "v_head_dim": "v_depth"}
_OF_RESULTS = (
    "out",
    "workspace",
    "num_splits",
    "return_lse",
    "return_partials",
    "return_tile_map",
    "tile_map",
)
_ALSO_OF_CALLS = ("sinks", "max_q_len", "indices")  # as well as of specs


class Result(NamedTuple):
    out: Any
    lse: Any
    tile_map: Any
    partials: Any


class Call:
    """A spec's calls share `kernels`, so that what a kernel keeps of one call shows in the next."""

    result: Result

    def __init__(self, draw: Draw, site: Site, kernels: dict[str, Any]) -> None:
        self.draw, self.site, self.arrays, self._kernels = draw, site, site.arrays, kernels
        self.target = "sm_80" if draw.on_sm_80 else site.target
        if find_target(self.target).mma == "mma_sync":
            vars(draw).update(depth=draw.depth, v_depth=draw.v_depth, fp8_mma=False)
        self.problems: list[str] = []
        self.proves_nothing = False

        kind = LatentScenario if draw.cache else Scenario
        self.problem = kind(*draw.lengths, **self._fields_of(kind)).arguments()
        for hook, value in self._hooks("alter"):
            hook(self, value)
        self.arguments = dict(self.problem)
        self.out_shape = (*self.problem["q"].shape[:-1], draw.v_depth)
        q_dtype = find_format(draw.cache).q_dtype if draw.cache else draw.dtype
        self.out_dtype = draw.out_dtype or ("bf16" if q_dtype == "e4m3" else q_dtype)

    def apply_options(self) -> list[Iterator[None]]:
        """Run each hook as far as the call, and return those that go on after it."""
        waiting = []
        for hook, value in self._hooks("apply"):
            if (rest := hook(self, value)) is not None:
                next(rest)
                waiting.append(rest)
        return waiting

    def check(self) -> list[str]:
        """Make the call, and return what is wrong with it."""
        waiting = self.apply_options()
        self.result = self.run(self.arguments)
        out, lse, *_ = self.result
        if (tuple(out.shape), dtype_name(out.dtype)) != (self.out_shape, self.out_dtype):
            return [f"the output is {out.dtype}{list(out.shape)}, not {self.out_dtype}{list(self.out_shape)}"]
        self.judge(out, lse)
        if not np.isfinite(self.arrays.get(out)).all():
            self.problems.append("the output is not finite everywhere")
        for rest in waiting:
            next(rest, None)
        return self.problems

    def run(self, arguments: Arguments) -> Result:
        function, given = self._bind(arguments)
        with self.site.running(self.draw.seed):
            results = function(**given)
        out, *rest = results if isinstance(results, tuple) else [results]
        return Result(
            out, *(rest.pop(0) if given.get(f"return_{x}") else None for x in ("lse", "tile_map", "partials"))
        )

    def run_backward(self, d_out: Any, d_lse: Any, wanted: list[str]) -> Any:
        function, given = self._bind(
            {name: x for name, x in self.arguments.items() if name not in _OF_RESULTS}
        )
        given |= {
            "d_out": d_out,
            "out": self.result.out,
            "lse": self.result.lse,
            "d_lse": d_lse,
            "wanted": wanted,
        }
        with self.site.running(self.draw.seed):
            if self.draw.compiled:
                return function.backward(**given)
            backward = mla_backward if self.draw.cache else attention_backward
            return backward(**given, deterministic=self.draw.deterministic)

    def workspace_bytes(self) -> int:
        kernel, given = self._bind(self.arguments)
        names = ("q", "kv_cache", "page_table", "kv_lens") if self.draw.cache else "qkv"
        with self.site.running(self.draw.seed):
            return int(kernel.workspace_bytes(*[given.pop(name) for name in names], **given))

    def placed(self, array: np.ndarray | None) -> Any:
        return None if array is None else self.arrays.put(array)

    def judge(self, out: Any, lse: Any, what: str = "", has_padding: bool = True) -> None:
        expected = self._expected if has_padding else replace(self._expected, padding=None)
        verdict = judge(expected, out, lse, least_baseline_error=rounding_error(expected))
        problems = [problem for problem in verdict.problems if not problem.startswith(PROVE_NOTHING)]
        self.proves_nothing |= len(problems) < len(verdict.problems)
        self.problems += [what + problem for problem in problems]

    def expect_same_bits(self, first: Any, second: Any, problem: str) -> None:
        a, b = (x if isinstance(x, np.ndarray) else self.arrays.get(x) for x in (first, second))
        if a.tobytes() != b.tobytes():
            self.problems.append(problem)

    @cached_property
    def _expected(self) -> Expected:
        draw, (q_lens, kv_lens) = self.draw, self.draw.lengths
        longest = max(q_lens)
        count = max(CHECKED_SCORES // (draw.heads * max(sum(kv_lens), 1)), FEWEST_ROWS)
        rows = np.random.default_rng(draw.seed).permutation(longest)[:count].tolist()
        # Large scores blur in Hopper's FP8 MMAs too, so they get the rule of Blackwell's.
        target = self.target if draw.spread == "normal" else "sm_100a"
        # These kernels round their operands, which alone moves a sharp row's LSE past its fixed tolerance.
        rounds = find_format(draw.cache).block is not None if draw.cache else draw.dtype == "f32"
        rounds |= draw.program in ROUND_SCORES
        return expected_for(
            self.problem, target, rows=sorted({0, max(longest - 1, 0), *rows}), lse_of_rounded=rounds
        )

    def _hooks(self, kind: str) -> Iterator[tuple[Callable[..., Any], Any]]:
        for name, option in OPTIONS.items():
            value, hook = getattr(self.draw, name), getattr(option, kind)
            if hook is not None and value is not None and value is not False:
                yield hook, value

    def _fields_of(self, kind: type) -> dict[str, Any]:
        options = {field.name: _OPTION_OF_FIELD.get(field.name, field.name) for field in fields(kind)}
        options |= {"cache": "kv_format"} if kind is Attention else {}
        return {field: getattr(self.draw, name) for field, name in options.items() if name in OPTIONS}

    def _bind(self, arguments: Arguments) -> tuple[Any, Arguments]:
        """Return what to call, and its keywords."""
        draw = self.draw
        tables: dict[str, Any] = {}
        captured, names = [], {id(array): name for name, array in learned_tables(arguments).items()}

        def put_table(array: np.ndarray) -> Any:
            if not draw.named_tables:
                captured.append(array)
                return self.arrays.put(array)
            tables[name := names.get(id(array), f"table{len(tables)}")] = self.arrays.put(array)
            return table(name=name, dtype=array.dtype, ndim=array.ndim)

        functions = {
            name: each.build(put_table)
            for name, each in arguments.items()
            if isinstance(each, Twins | ProgramTwins)
        }
        given = placed(arguments | functions, self.arrays.put) | ({"tables": tables} if tables else {})
        if not draw.compiled:
            given |= {"batch_invariant": draw.batch_invariant, "target": self.target}
            return mla_decode if draw.cache else attention, given
        kind = MLADecode if draw.cache else Attention
        spec: Arguments = self._fields_of(kind) | functions
        if captured or self.target not in self._kernels:
            self._kernels[self.target] = self._compile(kind(**spec))
        keywords = {
            name: value for name, value in given.items() if name not in spec or name in _ALSO_OF_CALLS
        }
        return self._kernels[self.target], keywords

    def _compile(self, spec: Attention | MLADecode) -> Any:
        paired = self.draw.in_pairs and uncompiled(spec, self.target).entries.get("long+pairs")
        return compile(spec, self.target, paired.report.schedule if paired else None)
