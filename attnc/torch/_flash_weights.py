"""The array through which FlashAttention shows tests what it dropped. No output or gradient comes from it."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnc.compiler.dropout import is_kept

from ._operators import Options

_PADDED_TO = 128


@torch.no_grad()
def signed_weights(
    q: Tensor, k: Tensor, options: Options, softcap: float, longest: tuple[int, int] | None = None
) -> Tensor:
    """Return `[batch, heads, queries, keys]`: each weight over its row's largest, negated if it was dropped.

    A ragged batch needs its `longest` sequences of queries and of keys.
    """
    if longest is None:
        q_lens, kv_lens = [torch.tensor([x.shape[1]], device=q.device) for x in (q, k)]
    else:
        q, q_lens = _as_dense(q, options["cu_seqlens_q"], longest[0])
        k, kv_lens = _as_dense(k, options["cu_seqlens_k"], longest[1])
    (batch, queries, heads, depth), keys = q.shape, k.shape[1]
    b, h, i, j = [
        torch.arange(size, dtype=torch.int32, device=q.device).view(-1, *[1] * (3 - axis))
        for axis, size in enumerate((batch, heads, queries, keys))
    ]
    q_lens, kv_lens = q_lens.int().view(-1, 1, 1, 1), kv_lens.int().view(-1, 1, 1, 1)
    visible, i = (i < q_lens) & (j < kv_lens), i + kv_lens - q_lens
    if options["mask"] is not None:
        visible = visible & options["mask"](b, h, i, j)

    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float().repeat_interleave(heads // k.shape[2], 2))
    scores = scores * (depth**-0.5 if options["scale"] is None else options["scale"])
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    if "tables" in options:
        scores = scores - options["tables"]["alibi_slopes"][..., None, None] * (i - j).abs()
    scores = pad(scores.masked_fill(~visible, -torch.inf), (0, 1), value=-torch.inf)
    weights = torch.where(visible, (scores - scores.amax(-1, keepdim=True))[..., :-1].exp(), 0)

    p, seed = scores.new_full((), options["dropout_p"], dtype=torch.float32), options["dropout_seed"]
    weights = torch.where(is_kept(p, seed[0], seed[1], b.long(), h, i, j), weights, -weights)
    return pad(weights.to(q.dtype), (0, -keys % _PADDED_TO, 0, -queries % _PADDED_TO))


def _as_dense(tokens: Tensor, offsets: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    rows = offsets[:-1, None] + torch.arange(longest, device=tokens.device)
    return pad(tokens, (0, 0, 0, 0, 0, 1))[rows.clamp(max=tokens.shape[0])], offsets.diff()
