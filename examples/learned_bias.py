"""Train a variant's own table: a bias for each head and distance learns where to look."""

import torch

import attnc.torch

TOKENS, DEPTH, LOOK_BACK = 48, 64, (3, 7)  # each head must learn to copy the value so many tokens back

device = "cuda" if torch.cuda.is_available() else "cpu"  # the CPU runs the kernels in the simulator
bias = torch.nn.Parameter(torch.zeros(len(LOOK_BACK), TOKENS, device=device))
optimizer = torch.optim.Adam([bias], lr=0.7)


def by_distance(s, b, h, q_idx, kv_idx):  # type: ignore[no-untyped-def]
    return s + bias[h, (q_idx - kv_idx).clamp(min=0)]


torch.manual_seed(0)
for step in range(8):
    q, k, v = torch.randn(3, 1, TOKENS, len(LOOK_BACK), DEPTH, dtype=torch.bfloat16).to(device)
    wanted = torch.stack([v[:, :, head].roll(back, 1) for head, back in enumerate(LOOK_BACK)], 2)
    out = attnc.torch.attention(q, k, v, mask=attnc.masks.causal(), score=by_distance)
    loss = (out - wanted)[:, max(LOOK_BACK) :].float().square().mean()
    optimizer.zero_grad()
    loss.backward()  # only the table's gradient is computed
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
print(f"The largest biases are at the distances {bias.argmax(1).tolist()}")
