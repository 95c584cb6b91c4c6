"""FlashAttention-3 and -4. Both read an unpaged copy of a cache, and choose their own splits."""

from __future__ import annotations

from typing import Any

from ..cases import SOFTCAP
from ..specs import Function
from ..workload import Workload
from . import Call, import_peer


def fa3_call(work: Workload) -> Call:
    case, names = work.case, "qkv" if work.case.fp8_mma else ""
    scales = {
        f"{x}_descale": work.put([[work.arguments[f"{x}_scale"]] * case.kv_heads] * case.batch) for x in names
    }
    return _call(import_peer("flash_attn_interface", "fa3_fwd_interface"), work, **scales)


def fa4_call(work: Workload) -> Call:
    library = import_peer("flash_attn.cute")
    options = {"score_mod": _fa4_alibi(work.case.q_heads)} if work.case.variant == "alibi" else {}
    return _call(library, work, **options)


def _fa4_alibi(heads: int) -> Function:
    cute, float32 = import_peer("cutlass.cute"), import_peer("cutlass").Float32

    def alibi(s: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
        slope = cute.math.exp2((h + 1).to(float32) * (-8 / heads), fastmath=True)
        return s + slope * (kv_idx - q_idx).to(float32)

    return alibi


def _call(library: Any, work: Workload, **options: Any) -> Call:
    case = work.case
    options |= {"softmax_scale": work.arguments["scale"], "causal": case.variant != "full", "num_splits": 0}
    if case.trains:
        options |= {"num_splits": 1, "deterministic": case.deterministic}
    if case.variant == "window":
        options["window_size"] = (case.window - 1, 0)
    if case.variant == "softcap":
        options["softcap"] = SOFTCAP
    if case.has_equal_lengths and not case.ragged and case.variant != "documents":
        function, arrays = library.flash_attn_func, work.dense
    else:
        function, arrays = library.flash_attn_varlen_func, work.packed
        options |= zip(("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"), work.offsets())
    if case.cache:  # the rotary columns are Q and K; `qv` meets the latent ones, which are V
        (q, cache), latent = arrays, case.v_depth
        arrays, options["qv"] = [q[..., latent:], cache[..., latent:], cache[..., :latent]], q[..., :latent]

    def call() -> Any:
        result = function(*arrays, **options)
        return result[0] if isinstance(result, tuple) else result

    return call
