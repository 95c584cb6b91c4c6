"""`attnc run`."""

from __future__ import annotations

import argparse

from attnc.compiler.targets import TARGETS


def add(commands: argparse._SubParsersAction) -> None:
    run = commands.add_parser("run", help="run a spec or a bundle on arrays from files, and write the output")
    run.add_argument("kernel", metavar="specs.py[:NAME] | BUNDLE", help="a spec, or a bundle's folder")
    run.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUTS",
        help=".npz or .safetensors files, with arrays named as the call's arguments: q, k, v, kv_lens, ...",
    )
    run.add_argument("-o", "--output", required=True, metavar="FILE", help="a .npz or .safetensors file")
    run.add_argument("--lse", action="store_true", help="write the LSE beside the output")
    run.add_argument(
        "--device",
        metavar="N|simulator",
        help="a GPU's number, or the simulator (default: GPU 0 if it can run the kernel, else the simulator)",
    )
    run.add_argument("--target", choices=list(TARGETS), help="default: the GPU's; in the simulator, sm_100a")
    run.set_defaults(command=_run)


def _run(arguments: argparse.Namespace) -> int:
    from ..run import run

    a = arguments
    print(run(a.kernel, a.inputs, a.output, lse=a.lse, device=a.device, target=a.target))
    return 0
