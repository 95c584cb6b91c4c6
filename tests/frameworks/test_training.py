"""Whole models learn through attnc as they do through their own attention, and so do the examples."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from .common import compiled, thorough
from .test_transformers import converted, random_model

EXAMPLES = Path(__file__).parents[2] / "examples"


def documents(generator, lengths):
    """Each repeats three tokens, so only attention can tell what comes next."""
    return [torch.randint(2, 96, (3,), generator=generator).repeat(length)[:length] for length in lengths]


def loss_of(model, documents):
    """attnc gets the documents packed into one row. The others get a row for each."""
    if model.config._attn_implementation == "attnc":
        batch = transformers.DataCollatorWithFlattening()([{"input_ids": x.tolist()} for x in documents])
    else:
        labels = torch.nn.utils.rnn.pad_sequence(documents, batch_first=True, padding_value=-100)
        batch = {"input_ids": labels.clamp(min=0), "labels": labels}
    with torch.autocast(model.device.type, torch.bfloat16, enabled=getattr(model, "autocasts", True)):
        return model(**{name: x.to(model.device) for name, x in batch.items()}, use_cache=False).loss


def contenders(name, device, reference="eager"):
    """Return a model on attnc, one in FP32, and one in BF16 that shows how much rounding matters."""
    model = random_model(name, device).requires_grad_().train()
    ours, exact, rounded = (converted(model, torch.float32, each) for each in ("attnc", "eager", reference))
    exact.autocasts = False
    return ours, exact, rounded


def gradients(model, loss):
    return dict(zip(dict(model.named_parameters()), torch.autograd.grad(loss, list(model.parameters()))))


@thorough
@pytest.mark.parametrize(
    ("name", "way"), [("llama", "plain"), ("gpt-oss", "plain"), ("llama", "compiled, with checkpoints")]
)
def test_gradients_on_a_packed_batch(device, name, way):
    models, batch = contenders(name, device), documents(torch.Generator().manual_seed(0), (19, 2, 7))
    if way != "plain":
        models[0].gradient_checkpointing_enable({"use_reentrant": False})
        models[0].model.forward = compiled(models[0].model.forward, device)
    ours, exact, rounded = (gradients(model, loss_of(model, batch)) for model in models)
    for parameter, right in exact.items():
        error, allowed = ((each[parameter] - right).norm() / right.norm() for each in (ours, rounded))
        assert error <= 2 * max(allowed, 2**-6), parameter


@thorough
def test_dropout_applies_only_in_training(device):
    model, batch = contenders("llama", device)[0], documents(torch.Generator().manual_seed(0), (9,))
    plain = loss_of(model, batch)
    dropping = copy.deepcopy(model)
    for layer in dropping.model.layers:
        layer.self_attn.attention_dropout = 0.5
    losses = [(torch.manual_seed(seed), loss_of(dropping, batch))[1] for seed in (1, 1, 2)]
    assert losses[0] == losses[1] != losses[2] != plain == loss_of(dropping.eval(), batch)


def loss_curve(model, steps=200):
    """Return the mean loss over each ten steps."""
    generator, losses = torch.Generator().manual_seed(0), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(steps):
        loss = loss_of(model, documents(generator, torch.randint(5, 60, (12,), generator=generator).tolist()))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).view(-1, 10).mean(1).cpu()


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "reference"), [("llama", "sdpa"), ("gpt-oss", "eager")])
def test_loss_curves(name, reference):
    torch.manual_seed(0)
    ours, exact, rounded = curves = [loss_curve(model) for model in contenders(name, "cuda", reference)]
    for label, curve in zip(("attnc", "eager FP32", reference), curves):
        print(f"{name:8} {label:11}", *(f"{loss:.3f}" for loss in curve[1::2]))
    assert ours[-1] < 0.7 * ours[0]
    assert (ours - exact).abs().max() <= max(3 * (rounded - exact).abs().max(), 0.01 * exact[0])


def run(example):
    environment = {name: value for name, value in os.environ.items() if name != "RANK"}
    done = subprocess.run(
        [sys.executable, EXAMPLES / example], capture_output=True, text=True, env=environment, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_table_learns_where_to_look():
    assert "at the distances [3, 7]" in run("learned_bias.py")


@pytest.mark.slow
def test_two_ranks_train_on_one_sequence():
    losses = dict(re.findall(r"(rank \d, step \d): loss ([\d.]+)", run("context_parallel.py")))
    assert len(losses) == 4 and losses["rank 0, step 1"] == losses["rank 1, step 1"]
    assert float(losses["rank 0, step 1"]) < float(losses["rank 0, step 0"])
