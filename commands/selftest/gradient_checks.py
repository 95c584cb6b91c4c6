"""The self-test's checks of the backward pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from attnc._attention import attention, attention_backward

from ..verify.gradient_accuracy import by_name, judge_gradients
from ..verify.gradients import count_softmaxes, expected_gradients, random_gradients, with_named_tables
from ..verify.scenario import Scenario
from .device_array import DeviceArray, Memory

REPEATS = 3


@dataclass(frozen=True)
class GradientCheck:
    scenario: Scenario  # with one output
    deterministic: bool = False
    target: str | None = None  # otherwise the GPU's best

    def run(self, memory: Memory, **options: Any) -> tuple[bool, str]:
        """Return whether the check passed, and a line about it."""
        arguments = self.scenario.arguments()
        given = with_named_tables(arguments, lambda values: DeviceArray(values, memory))
        given |= {"target": self.target, **options}
        has_lse = count_softmaxes(arguments) == 1
        results = attention(**given, return_lse=True) if has_lse else [attention(**given)]
        drawn = random_gradients([each.to_numpy() for each in results], arguments["q"])
        given |= zip(("out", "lse"), [*results, None])
        given |= zip(("d_out", "d_lse"), (DeviceArray(each, memory) for each in drawn))

        expected, bits = expected_gradients(arguments, drawn[:1], *drawn[1:]), set()
        for _ in range(REPEATS):
            gradients = by_name(attention_backward(**given, deterministic=self.deterministic))
            found = {name: gradient.to_numpy() for name, gradient in gradients.items()}
            if not (verdict := judge_gradients(expected, found)).passed:
                return False, str(verdict)
            bits.add(b"".join(gradient.tobytes() for gradient in found.values()))
        if self.deterministic and len(bits) > 1:
            return False, f"{verdict}, but {REPEATS} deterministic calls gave different bits"
        return True, str(verdict)


def _scenario(**fields: Any) -> Scenario:
    common: dict[str, Any] = {"heads": 4, "kv_heads": 2, "depth": 128, "mask": "causal"}
    return Scenario([331, 130], [500, 70], **(common | fields))


GRADIENT_CHECKS = {
    "gradients, causal": GradientCheck(_scenario()),
    "gradients, FP16, depth 64": GradientCheck(_scenario(dtype="f16", depth=64, mask=None, kv_heads=4)),
    "gradients, ragged, sinks": GradientCheck(_scenario(ragged=True, sinks=True, mask="window")),
    "gradients, depth 256": GradientCheck(_scenario(depth=256, score="softcap")),
    "gradients, depth 512": GradientCheck(_scenario(depth=512)),
    "gradients of a table": GradientCheck(_scenario(score="relative", depth=192, v_depth=128)),
    "gradients, deterministic": GradientCheck(_scenario(score="alibi", sinks=True), deterministic=True),
    "gradients with dropout": GradientCheck(_scenario(dropout_p=0.2)),
    "gradients of a program": GradientCheck(_scenario(program="differential")),
    "gradients, lists of blocks": GradientCheck(_scenario(block_size=(128, 128))),
    "gradients for sm_80": GradientCheck(_scenario(), target="sm_80"),
}
