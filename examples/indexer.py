"""Top-k sparse attention, as in DeepSeek V3.2: an indexer in PyTorch chooses keys, and attnc attends to them.

It runs on a GPU if there is one, and otherwise in the simulator.
"""

import torch

import attnc

TOKENS, NEW_TOKENS, TOP_K, PAGE_SIZE = 1024, 3, 96, 64
HEADS, INDEX_HEADS, INDEX_DEPTH = 16, 4, 128
SCALE = 192**-0.5


def choose_keys(index_q: torch.Tensor, index_k: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Return `[batch, new tokens, TOP_K]` positions. A query with fewer earlier keys gets -1 for the rest."""
    scores = torch.einsum("bthd,bsd->bths", index_q, index_k).relu()
    scores = torch.einsum("bth,bths->bts", weights, scores)
    positions = torch.arange(TOKENS, device=scores.device)
    best = scores.masked_fill(positions > positions[-NEW_TOKENS:, None], -torch.inf).topk(TOP_K)
    return best.indices.masked_fill(best.values == -torch.inf, -1)


def main() -> None:
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        latents = torch.randn(TOKENS, 576).bfloat16()
        q = torch.randn(1, NEW_TOKENS, HEADS, 576).bfloat16()
        chosen = choose_keys(
            torch.randn(1, NEW_TOKENS, INDEX_HEADS, INDEX_DEPTH),
            torch.randn(1, TOKENS, INDEX_DEPTH),
            torch.rand(1, NEW_TOKENS, INDEX_HEADS),
        )
        page_table, kv_lens = torch.randperm(TOKENS // PAGE_SIZE)[None], torch.tensor([TOKENS])
        cache = torch.empty(TOKENS // PAGE_SIZE, PAGE_SIZE, 576, dtype=torch.bfloat16)
    cache[page_table[0]] = latents.view(-1, PAGE_SIZE, 576)

    # With a page table, the lists hold positions in the sequence, so the indexer's result goes in as it is.
    out = attnc.mla_decode(q, cache, page_table, kv_lens, scale=SCALE, indices=chosen)

    keys = latents[chosen].float()
    scores = (q.float() @ keys.mT * SCALE).masked_fill(chosen[:, :, None] < 0, -torch.inf)
    error = (out - scores.softmax(-1) @ keys[..., :512]).abs().max()
    print(f"Each of {NEW_TOKENS} queries read {TOP_K} of {TOKENS} keys. The largest error is {error:.1e}.")
    assert error < 2e-2


if __name__ == "__main__":
    main()
