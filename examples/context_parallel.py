"""Train on a sequence that is divided among ranks: keys and values go round a ring, and the parts merge.

python examples/context_parallel.py                         # two processes on the CPU, in the simulator
torchrun --nproc-per-node 8 examples/context_parallel.py    # a process for each GPU
"""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import attnc.torch

HEADS, DEPTH, WIDTH = 2, 64, 32  # the heads share one of keys and one of values


def from_neighbour(tensor: Tensor, step: int) -> Tensor:
    rank, ranks, received = dist.get_rank(), dist.get_world_size(), tensor.new_empty(tensor.shape)
    send = dist.P2POp(dist.isend, tensor.contiguous(), (rank + step) % ranks)
    for request in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, received, (rank - step) % ranks)]):
        request.wait()
    return received


class PassOn(torch.autograd.Function):
    """Sends a tensor to the next rank, and its gradient back."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return from_neighbour(tensor, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return from_neighbour(gradient, -1)


def ring_attention(q: Tensor, kv: Tensor) -> Tensor:
    """Take and return this rank's tokens."""
    rank, ranks, tokens, parts = dist.get_rank(), dist.get_world_size(), q.shape[1], []
    for step in range(ranks):
        kv = PassOn.apply(kv) if step else kv
        # Positions in the whole sequence, so that one mask serves every shard, and skips the later ones.
        offsets = {"q_offset": rank * tokens, "kv_offset": (rank - step) % ranks * tokens}
        k, v = kv.chunk(2, 2)
        parts.append(attnc.torch.attention(q, k, v, mask=attnc.masks.causal(), return_lse=True, **offsets))
    return attnc.torch.merge([out for out, _ in parts], [lse for _, lse in parts])[0]


def plain_attention(q: Tensor, kv: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, *kv.chunk(2, 2)))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def loss_of(weight: Tensor, x: Tensor, attention: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Each head must repeat its token."""
    q, kv = (x @ weight.to(x.dtype)).unflatten(-1, (-1, DEPTH)).split([HEADS, 2], 2)
    return (attention(q, kv)[..., :WIDTH] - x[:, :, None]).double().square().sum()


def train(device: torch.device, tokens_per_rank: int) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(WIDTH, (HEADS + 2) * DEPTH).to(device) * WIDTH**-0.5)
    optimizer = torch.optim.Adam([weight], lr=0.02)
    # Each rank makes the whole sequence only to check its gradient.
    x = torch.randn(1, ranks * tokens_per_rank, WIDTH).to(device, torch.bfloat16)
    for step in range(2):
        loss = loss_of(weight, x.chunk(ranks, 1)[rank], ring_attention)
        (weight.grad,), loss = torch.autograd.grad(loss, weight), loss.detach()
        for total in (weight.grad, loss):
            dist.all_reduce(total)
        (expected,) = torch.autograd.grad(loss_of(weight, x.double(), plain_attention), weight)
        error = (weight.grad - expected).abs().max() / expected.abs().max()
        print(f"rank {rank}, step {step}: loss {loss:.1f}, and the gradient is wrong by {error:.2%} at most")
        if not error <= 2**-6:
            raise SystemExit("That is more than BF16 rounding explains.")
        optimizer.step()
    dist.destroy_process_group()


def simulated_rank(rank: int, folder: str) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=f"file://{folder}/ranks", rank=rank, world_size=2)
    train(torch.device("cpu"), 70)


def main() -> None:
    if "RANK" not in os.environ:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(simulated_rank, (folder,), nprocs=2)
    elif torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl", device_id=device)
        train(device, 1024)
    else:
        dist.init_process_group("gloo")
        train(torch.device("cpu"), 70)


if __name__ == "__main__":
    main()
