"""Small specs, of every kind that `attnc tune` takes."""

import numpy as np

import attnc
from attnc.lang import inf, log, program, sigmoid, softmax, tanh, where

_SMALL = {"q_heads": 4, "kv_heads": 2, "head_dim": 64}
_ids = attnc.table(name="ids", dtype="int32", ndim=1)
_slopes = np.array([0.5, 0.1, 0.02, 0.004], np.float32)
_gates = attnc.table(np.linspace(-2, 2, 256, dtype=np.float32).reshape(4, 64))


@program
def _sigmoid_attention(q, k, v, at):
    return where(at.visible, sigmoid((q @ k.T) * at.scale - log(at.kv_len)), 0.0) @ v


def _gated_and_largest(q, k, v, at):
    scores = where(at.visible, (q @ k.T) * at.scale, -inf)
    return (softmax(scores) @ v) * sigmoid(_gates[at.head]), scores.max(-1, keepdims=True)


causal = attnc.Attention(**_SMALL, mask=attnc.masks.causal())
deep = attnc.Attention(**_SMALL | {"head_dim": 128}, mask=attnc.masks.causal())
decode = attnc.Attention(
    **_SMALL, kv_dtype="e4m3", page_size=16, max_q_len=2, sinks=True, score=attnc.scores.alibi(_slopes)
)
documents = attnc.Attention(
    **_SMALL,
    dtype="f16",
    ragged=True,
    mask=lambda b, h, q_idx, kv_idx: _ids[q_idx] == _ids[kv_idx],
    score=lambda s, b, h, q_idx, kv_idx: 5 * tanh(s / 5),
)
no_softmax = attnc.Attention(**_SMALL, mask=attnc.masks.causal(), program=_sigmoid_attention)
two_outputs = attnc.Attention(**_SMALL, mask=attnc.masks.causal(), program=_gated_and_largest)
four_bits = attnc.Attention(**_SMALL, cache="nvfp4_vllm", page_size=16, max_q_len=2, out_dtype="e4m3")
fp8 = attnc.Attention(**_SMALL, dtype="e4m3", fp8_mma=True)
invariant = attnc.Attention(**_SMALL, max_q_len=1, batch_invariant=True)
tf32 = attnc.Attention(**_SMALL, dtype="f32", mask=attnc.masks.sliding_window(40))
blocks = attnc.Attention(**_SMALL, mask=attnc.masks.causal(), block_size=(64, 32), full_blocks=True)
latent_slots = attnc.MLADecode(
    heads=16,
    page_size=16,
    head_dim=64,
    v_head_dim=32,
    indices="slots",
    extra_page_size=2,
    ragged=True,
    max_q_len=2,
    score=lambda s, b, h, q_idx, kv_idx: s + (q_idx - kv_idx) % 3,
)
latent = attnc.MLADecode(heads=16)
latent_blocks = attnc.MLADecode(heads=16, cache="fp8_block64", ragged=True, max_q_len=2)
latent_fp8 = attnc.MLADecode(heads=16, cache="fp8_native")
latent_640 = attnc.MLADecode(heads=16, cache="fp8_token", quantized_q=True, ragged=True, max_q_len=2)
latent_656 = attnc.MLADecode(heads=16, cache="fp8_flashmla")
