"""PyTorch's ways to write a program mean what they mean on real tensors. No kernel runs here."""

import numpy as np
import pytest

import attnc
from attnc._spec import trace_spec
from attnc.commands.tune.expected import GraphAttention

torch = pytest.importorskip("torch")

Q, K, V = (torch.from_numpy(np.random.default_rng(n).standard_normal((n, 64))) for n in (5, 7, 7))
V = V.flip(0)
GAIN = torch.linspace(0.5, 1.5, 64, dtype=torch.float64)


@pytest.mark.parametrize(
    "source",
    [
        "F.softmax(q @ k.transpose(-1, -2) / q.size(-1), dim=-1) @ v",
        "torch.matmul(torch.matmul(q, k.t()).softmax(dim=-1), v)",
        "torch.einsum('qk,kd->qd', torch.einsum('...id,...jd->...ij', q, k).tanh(), v)",
        "torch.einsum('kd,qk->qd', v, torch.einsum('kd,qd->qk', k, q))",
        "(F.normalize(q, dim=-1) @ F.normalize(k, p=1).T) @ v",
        "(F.rms_norm(q, [64], gain) @ F.layer_norm(k, [64], gain, gain, 0.1).T) @ v",
        "((q / q.norm(dim=-1, keepdim=True)) @ (k / torch.linalg.norm(k, torch.inf, -1, True)).T) @ v",
        "((F.elu(q) + 1) @ F.elu(k, 0.5).T) @ v",
        "(q.softmax(-1) @ F.log_softmax(k, -1).T) @ v",
        "((q @ k.T / 8).softmax(-1) * (q @ k.T / 8).log_softmax(-1)).sum(-1, keepdim=True)",
    ],
)
def test_it_matches_real_tensors(source):
    program = eval(f"lambda q, k, v, at: {source}", {"torch": torch, "F": torch.nn.functional, "gain": GAIN})
    trace = trace_spec(attnc.Attention(head_dim=64, program=program))
    positions = {"head": np.zeros((1, 1, 1, 1), int), "query": np.arange(5)[None, :, None, None]}
    positions["key"] = np.arange(7)[None, None, :, None]
    operands = {"q": Q.numpy()[None], "k": K.numpy(), "v": V.numpy()}
    tables = {name: source.array.numpy() for name, source in trace.sources.items()}
    actual = GraphAttention(positions, tables, operands).run(trace.outputs[0], None)[0]
    np.testing.assert_allclose(actual, program(Q, K, V, None), rtol=1e-4, atol=1e-5)
