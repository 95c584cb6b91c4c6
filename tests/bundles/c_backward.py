"""A bundle whose backward pass runs from C, in the shape of a Python kernel."""

from types import SimpleNamespace

import numpy as np

from attnc.dtypes import dtype_name
from attnc.runtime.frameworks import FRAMEWORKS

from .c_interface import Ghost, c_call, c_gradients

IN_C = {"q": "q", "k": "k", "v": "v", "sinks": "sinks", "kv_cache": "k", "extra_kv_cache": "extra_k"}


class BackwardFromC:
    """It writes into views with gaps, from a dirty workspace. `on_array` sees each array that C gets."""

    def __init__(self, backend, kernel, launcher, handle, on_array=lambda address, size: None):
        self._backend, self._kernel, self._on_array = backend, kernel, on_array
        self._launcher, self._handle = launcher, handle

    def __call__(self, *arrays, **arguments):
        return self._kernel(*arrays, **arguments)

    def _ghost(self, value):
        if isinstance(value, dict):
            return {name: self._ghost(item) for name, item in value.items()}
        if isinstance(value, tuple):
            return tuple(map(self._ghost, value))
        if not hasattr(value, "shape"):
            return value
        address, layout = FRAMEWORKS[type(value)].describe(value)
        self._on_array(address, layout.span_bytes)
        return Ghost(dtype_name(value.dtype), layout.shape, address, layout.strides)

    def backward(self, d_out, *arrays, d_lse, wanted, **arguments):
        backend, gaps, (*operands, out, lse) = self._backend, [], arrays
        arguments |= zip(
            "qkv" if len(operands) == 3 else ("q", "kv_cache", "page_table", "kv_lens"), operands
        )

        def fresh(like):
            like = backend.get(like)
            memory = backend.put(np.full((*like.shape[:-1], 2, like.shape[-1]), np.nan, like.dtype))
            gaps.append(memory[..., 1, :])
            return memory[..., 0, :]

        own = {name: fresh(arguments[name]) for name in IN_C if arguments.get(name) is not None}
        tables = {name: fresh(array) for name, array in arguments.get("tables", {}).items()}
        d_outs = {f"d_out{n or ''}": x for n, x in enumerate(d_out if isinstance(d_out, tuple) else [d_out])}
        given = (
            d_outs | {f"d_{IN_C[name]}": x for name, x in own.items()} | {"d_lse": d_lse, "d_tables": tables}
        )
        gradients = c_gradients(**self._ghost(given))
        call = c_call(self._ghost(arguments | {"out": out, "lse": lse}))
        size = self._launcher.backward_workspace_bytes(self._handle, call, gradients)
        workspace = backend.put(np.full(size + 1, 255, np.uint8))[1:]
        self._launcher.backward(self._handle, call, gradients, self._ghost(workspace).address, size)
        assert all(np.isnan(backend.get(gap)).all() for gap in gaps), "wrote between a gradient's rows"
        return SimpleNamespace(**own, tables=tables)
