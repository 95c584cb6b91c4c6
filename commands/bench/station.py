"""The benchmark's work on the GPU. It runs in a worker, as a faulty contender can ruin its process."""

from __future__ import annotations

import gc
import warnings
from importlib import metadata
from typing import Any

import torch

from attnc import compile
from attnc.compiler.targets import TARGETS
from attnc.errors import Error
from attnc.torch import flex_attention

from . import host, timing
from .cases import Case
from .lineup import PEERS
from .peers import Call
from .peers.flash_attention import fa3_call, fa4_call
from .peers.flashinfer import flashinfer_call
from .peers.flashmla import flashmla_call
from .peers.pytorch import cudnn_call, fa2_call, flex_call
from .results import HostCost, Outcome
from .specs import spec_of
from .training import Training, workload_of
from .workload import Workload, device_target

PEER_CALLS = {
    "fa3": fa3_call,
    "fa4": fa4_call,
    "cudnn": cudnn_call,
    "flashinfer": flashinfer_call,
    "flashmla": flashmla_call,
    "flex": flex_call,
    "fa2": fa2_call,
}


def call_of(work: Workload, name: str, schedule: Any = None) -> Call:
    """A contender that is named after a target is compiled for that."""
    if isinstance(work, Training):
        if schedule is not None:
            raise Error("training cases race no schedules")
        target = name if name in TARGETS else device_target()
        return work.with_backward(PEER_CALLS[name](work) if name in PEER_CALLS else work.our_forward(target))
    if name in PEER_CALLS:
        return PEER_CALLS[name](work)
    if work.case.has_block_mask:
        (q, k, v), block_mask = (array.transpose(1, 2) for array in work.arrays), work.block_mask
        return lambda: flex_attention(q, k, v, block_mask=block_mask).transpose(1, 2)
    target = name if name in TARGETS else device_target()
    kernel = compile(spec_of(work.case, work.mask, work.score), target=target, schedule=schedule)
    return lambda: kernel(*work.arrays, **work.arguments)


class Station:
    def __init__(self) -> None:
        warnings.simplefilter("ignore")  # PyTorch warns once for each back end that it did not pick
        self._work: Workload | None = None
        self._graphs: dict[str, timing.Graph] = {}

    def describe(self) -> str:
        cudnn = torch.backends.cudnn.version() or 0
        versions = [f"PyTorch {torch.__version__}", f"cuDNN {cudnn // 10000}.{cudnn // 100 % 100}"]
        for package in (package for peer in PEERS.values() for package in peer.packages):
            versions += [f"`{package}` {found.version}" for found in metadata.distributions(name=package)][:1]
        return f"{torch.cuda.get_device_name()}, {', '.join(versions)}."

    def ceilings(self, rounds: int) -> dict[str, float]:
        return timing.measure_ceilings(rounds)

    def host_costs(self, rounds: int) -> list[HostCost]:
        return [*host.start_costs(device_target(), rounds), *host.call_costs(device_target())]

    def rehearse(self, case: Case, name: str) -> None:
        """Make one call, which leaves a contender's kernel in its disk cache."""
        work = workload_of(case)
        torch.cuda.empty_cache()  # many processes share the GPU now
        self._first_call(work, name, None)
        del work
        gc.collect()
        torch.cuda.empty_cache()

    def begin(self, case: Case) -> None:
        self._work, self._graphs = None, {}
        self._work = workload_of(case)

    def enter(self, name: str, schedule: Any) -> Outcome:
        """Capture a contender's call, and check its result."""
        assert self._work is not None
        call = self._first_call(self._work, name, schedule)
        if isinstance(call, str):
            return Outcome(refusal=call)
        is_eager = self._work.case.trains or self._work.case.has_block_mask
        graph = self._graphs[name] = (timing.Eager if is_eager else timing.Graph)(call)
        return Outcome(wrong=self._work.problem_with(graph.result(), is_peer=name in PEERS))

    def turn(self, name: str) -> tuple[float, int | None]:
        return timing.take_turn(self._graphs[name])

    def _first_call(self, work: Workload, name: str, schedule: Any) -> Call | str:
        """Return the call, or why it was refused."""
        try:
            call = call_of(work, name, schedule)
            call()
            return call
        except Exception as error:  # the peers refuse with exceptions of many types
            return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        finally:
            torch.cuda.synchronize()  # raises after a fault, so that this process is replaced
