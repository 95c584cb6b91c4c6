"""The cases that time a forward and a backward pass together, through autograd."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import torch

from attnc import masks
from attnc.torch import attention

from ..verify.arrays import TorchArrays
from ..verify.gradient_accuracy import judge_gradients
from ..verify.gradients import ExpectedGradients, expected_gradients
from ..verify.variants import built_in
from .cases import Case
from .peers import Call
from .workload import Workload


class Training(Workload):
    def __init__(self, case: Case, device: str = "cuda") -> None:
        super().__init__(case, device)
        self.arrays = [array.requires_grad_() for array in self.arrays]
        shape = *self.arrays[0].shape[:-1], case.v_depth
        self._d_out = TorchArrays(device).normal(np.random.default_rng(1), *shape).bfloat16()
        self.gradients: dict[str, Any] = {}  # of the latest call

    def our_forward(self, target: str) -> Call:
        options: dict[str, Any] = {
            "mask": masks.causal() if self.case.variant == "causal" else self.mask,
            "score": self.score,
        }
        options |= {"deterministic": self.case.deterministic, "target": target, **self.arguments}
        return lambda: attention(*self.arrays, **options)

    def with_backward(self, forward: Call) -> Call:
        def call() -> Any:
            out = forward()
            self.gradients = dict(
                zip("qkv", torch.autograd.grad(out, self.arrays, self._d_out.view(out.shape)))
            )
            return out.detach()

        return call

    def _last_group(self, array: Any) -> Any:
        """Of the last sequence. A training case's functions are the same for all heads and sequences."""
        return array.detach()[-1:, :, -array.shape[2] // self.case.kv_heads :]

    @cached_property
    def _expected_gradients(self) -> ExpectedGradients:
        functions = {"mask": self.mask, "score": self.score}
        arguments = dict(zip("qkv", map(self._last_group, self.arrays))) | self.arguments
        arguments |= {role: built_in(each, each) for role, each in functions.items() if each}
        return expected_gradients(arguments, [self._last_group(self._d_out)])

    def problem_with(self, out: Any, is_peer: bool = False) -> str | None:
        with torch.no_grad():
            if problem := super().problem_with(out, is_peer):
                return problem
        if not all(torch.isfinite(gradient).all() for gradient in self.gradients.values()):
            return "a gradient is not finite everywhere"
        for tokens in (slice(None), slice(self.case.q_len // 8, None)):  # the first are large, as outputs are
            found = {name: self._last_group(gradient)[:, tokens] for name, gradient in self.gradients.items()}
            if not (verdict := judge_gradients(self._expected_gradients.only(tokens), found)).passed:
                return str(verdict)
        return None


def workload_of(case: Case) -> Workload:
    return Training(case) if case.trains else Workload(case)
