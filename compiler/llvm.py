"""A module of NVVM ops to PTX, with upstream MLIR and LLVM."""

from __future__ import annotations

import io
from pathlib import Path

from mlir import _mlir_libs, ir
from mlir.dialects import gpu
from mlir.passmanager import PassManager

from .cache_files import remembered

TO_LLVM = (
    "convert-nvgpu-to-nvvm,convert-scf-to-cf,convert-vector-to-llvm,convert-nvvm-to-llvm,"
    "convert-math-to-llvm,convert-arith-to-llvm,convert-cf-to-llvm,convert-ub-to-llvm,"
    "reconcile-unrealized-casts,ensure-debug-info-scope-on-llvm-func{emission-kind=DebugDirectivesOnly}"
)
_TO_PTX = f"{TO_LLVM},gpu-module-to-binary{{format=isa}}"


def run_upstream(module: ir.Module, passes: str) -> None:
    manager = PassManager.parse(f"builtin.module({passes})")
    manager.enable_verifier(False)  # the module has been verified, and each check takes as long as a pass
    manager.run(module.operation)


def to_ptx(module: ir.Module) -> str:
    """The module holds one gpu.module, and may be used up."""

    def run() -> bytes:
        run_upstream(module, _TO_PTX)
        return bytes(gpu.ObjectAttr(module.body.operations[0].attributes["objects"][0]).object).rstrip(b"\0")

    source = io.BytesIO()
    module.body.operations[0].operation.write_bytecode(source)
    libraries = sorted(Path(_mlir_libs.__file__).parent.glob("*.so*"))
    version = repr([_TO_PTX, *((path.name, path.stat().st_size) for path in libraries)])
    return remembered("llvm", version, source.getvalue(), run).decode()
