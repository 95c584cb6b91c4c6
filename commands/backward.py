"""What `--backward` and `--launch` mean, for the commands that take them."""

from __future__ import annotations

from dataclasses import replace

from attnc._mla_spec import MLADecode
from attnc._spec import Attention
from attnc.compiler.chain import Chain, Stage
from attnc.errors import ArgumentError


def with_backward(name: str, spec: Attention | MLADecode) -> Attention | MLADecode:
    if isinstance(spec, MLADecode) and not spec.indices:
        raise ArgumentError(f"{name} reads a paged cache, which has no gradients; drop --backward")
    return replace(spec, backward=True)


def chosen_stages(chain: Chain, launch: str | None) -> list[Stage]:
    if launch is None:
        return list(chain.passes.values())
    if launch not in chain.passes:
        raise ArgumentError(f"--launch is {launch!r}; this entry's loops are in {', '.join(chain.passes)}")
    return [chain.passes[launch]]
