"""An MLIR context that knows the dialects, and verification beyond IRDL's."""

from __future__ import annotations

from mlir import ir
from mlir._mlir_libs import _mlir
from mlir.dialects import irdl

from attnc.errors import CompileError

from . import attn, pipe, tile
from .declare import DECLARED_OPS
from .traversal import walk

# The bindings look for a Python module for each op's dialect, and repeat a search that fails at every op.
_mlir.globals.append_dialect_search_prefix(__package__)


def new_context() -> ir.Context:
    context = ir.Context()
    context.enable_multithreading(False)
    with context, ir.Location.unknown():
        definitions = ir.Module.create()
        with ir.InsertionPoint(definitions.body):
            for dialect in (attn.dialect, tile.dialect, pipe.dialect):
                dialect.emit_irdl()
        irdl.load_dialects(definitions)
    return context


def verify(module: ir.Module) -> None:
    try:
        module.operation.verify()
    except ir.MLIRError as error:
        raise CompileError(str(error)) from None
    for op in walk(module.operation):
        if declared := DECLARED_OPS.get(op.name):
            declared(op).verify()
