"""Check and time one case on the GPU."""

from __future__ import annotations

import subprocess
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from attnc.errors import Error

from .cases import CASES, Case
from .contenders import PEER_CALLS, Call, UnsupportedError, attnc_call
from .latent import LATENT_PEER_CALLS, LatentWorkload
from .results import OURS, CaseResult, Outcome
from .timing import Graph, time_in_turns
from .workload import Workload

REASON_CHARACTERS = 300


def describe_machine() -> str:
    cudnn = torch.backends.cudnn.version() or 0
    cudnn_version = f"{cudnn // 10000}.{cudnn // 100 % 100}"
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {cudnn_version}."


def workload_of(case: Case) -> Workload:
    return LatentWorkload(case) if case.cache else Workload(case)


def _peer_call(case: Case, peer: str) -> Callable[[Workload], Call]:
    return LATENT_PEER_CALLS[peer] if case.cache else PEER_CALLS[peer]


def measure_case(
    case: Case, peers: Sequence[str], schedules: Mapping[str, Any], rounds: int, ceilings: dict[str, float]
) -> CaseResult:
    work = workload_of(case)
    entrants: dict[str, tuple[Workload, Callable[[Workload], Call]]] = {OURS: (work, attnc_call)}
    entrants |= {name: (work, partial(attnc_call, schedule=each)) for name, each in schedules.items()}
    entrants |= {peer: (work, _peer_call(case, peer)) for peer in case.peers if peer in peers}
    if case.compared_case:
        entrants[case.compared_case] = (workload_of(CASES[case.compared_case]), attnc_call)

    outcomes, graphs = {}, {}
    for name, (its_work, prepare) in entrants.items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # PyTorch warns once for each back end that it did not pick
                graphs[name] = Graph(prepare(its_work))
        except Exception as error:  # the peers refuse with exceptions of many types
            outcomes[name] = Outcome(refusal=_reason(error))
        else:
            check = its_work.problem_with_peer if name in case.peers else its_work.problem_with
            outcomes[name] = Outcome(wrong=check(graphs[name].result()))
    for name, seconds in time_in_turns(graphs, rounds).items():
        outcomes[name].rounds, outcomes[name].sm_mhz = seconds, graphs[name].sm_mhz
    return CaseResult(case, work.flops, outcomes, ceilings)


def _reason(error: Exception) -> str:
    kind = "" if isinstance(error, Error | UnsupportedError) else f"{type(error).__name__}: "
    return (kind + " ".join(str(error).split()))[:REASON_CHARACTERS]


def fill_caches(cases: Sequence[Case], peers: Sequence[str], jobs: int) -> None:
    """Compile side by side, each case in its own process. Failures show later, when the case runs."""

    def run(case: Case) -> None:
        code = f"from {__name__} import compile_case; compile_case({case.name!r}, {list(peers)!r})"
        subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, check=False)

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(run, cases))


def compile_case(name: str, peers: Sequence[str]) -> None:
    work = workload_of(CASES[name])
    compiled_peers = [peer for peer in ("flex", "flashinfer") if peer in peers and peer in work.case.peers]
    for prepare in (attnc_call, *(_peer_call(work.case, peer) for peer in compiled_peers)):
        try:
            prepare(work)()
        except Exception as error:  # one refusal must not keep the others from compiling
            print(_reason(error), file=sys.stderr)
