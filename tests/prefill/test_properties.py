"""Seeded random problems, and what must hold between two calls."""

import numpy as np
import pytest

from attnc.commands.verify.scenario import Scenario
from attnc.commands.verify.variants import MASKS, SCORES

from ..support.backends import assert_same_bits
from ..support.inputs import awkward_length, dense, fitted


@pytest.mark.sample(2)
@pytest.mark.parametrize("draw", range(40))
def test_random_lengths_offsets_and_scales(backend, random_for, draw):
    random = random_for(draw)
    most = 1200 if backend.on_gpu else 320
    q_len, kv_len = awkward_length(random, most), awkward_length(random, most)
    mask = random.choice([None, "causal", "window", "any-of"])
    arguments = dense(q_len, kv_len, batch=random.randint(1, 2), mask=mask, seed=draw)
    shift = random.choice([0, 0, 4096, -50])
    offsets = {"q_offset": shift + random.randint(-q_len // 2, kv_len), "kv_offset": shift}
    backend.check({**arguments, **offsets, "scale": random.uniform(0.05, 0.25)})


@pytest.mark.sample(1, divided=True)
@pytest.mark.parametrize("draw", range(14))
def test_random_kernels(backend, random_for, draw):
    random = random_for(draw)
    most = 600 if backend.on_gpu else 200
    kv_heads, batch, depth = random.randint(1, 2), random.randint(1, 2), 8 * random.randint(1, 24)
    scenario = Scenario(
        [awkward_length(random, most)] * batch,
        [awkward_length(random, 2 * most)] * batch,
        heads=kv_heads * random.randint(1, 3),
        kv_heads=kv_heads,
        depth=depth,
        v_depth=random.choice([depth, 8 * random.randint(1, 24)]),
        dtype=random.choice(["bf16", "f16"]),
        mask=random.choice([None, *MASKS]),
        score=random.choice([None, None, None, *SCORES]),
        sinks=random.random() < 0.3,
        seed=draw,
    )
    print(scenario)
    backend.check(fitted(scenario))


def test_same_call_gives_the_same_bits(backend):
    tokens, batch, repeats = (1500, 24, 8) if backend.on_gpu else (260, 1, 1)
    arguments = dense(tokens, tokens, batch=batch, depth=128, mask="causal")
    first = backend.check(arguments, rows=range(0, tokens, 37))
    for _ in range(repeats):
        for ours, again in zip(first, backend.run(arguments)):
            assert_same_bits(ours, again)


def test_inputs_are_left_alone(backend):
    arguments = dense(70, 140, sinks=True)
    on_device = {name: backend.put(array.copy()) for name, array in arguments.items()}
    assert np.abs(backend.get(backend.call(on_device))).max() > 0.1
    for name, array in arguments.items():
        assert_same_bits(backend.get(on_device[name]), array)
