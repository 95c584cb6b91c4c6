"""Short ways to make the arguments of a call.

Heads, depths, types, functions and sinks are compiled in. Tests keep to the defaults where they can, and so
share kernels.
"""

from dataclasses import replace

from attnc.commands.verify.latent_scenario import LatentScenario, packed
from attnc.commands.verify.scenario import Scenario
from attnc.commands.verify.variants import MOST_TREE_QUERIES, NEED_A_KEY_PER_QUERY

SERVED = {"heads": 8, "kv_heads": 2, "depth": 128, "page_size": 16, "mask": "causal", "sinks": True}


def dense(q_len, kv_len, batch=1, **fields):
    return Scenario([q_len] * batch, [kv_len] * batch, **fields).arguments()


def sequences(q_lens, kv_lens, **fields):
    return Scenario(q_lens, kv_lens, **fields).arguments()


def decode(kv_lens, q_len=1, **fields):
    return sequences([q_len] * len(kv_lens), kv_lens, **SERVED | fields)


def latent(kv_lens, q_len=1, change=None, **fields):
    """Split MLA decode, with one kernel for each format. `change` edits the FP32 arguments in place."""
    scenario = LatentScenario([q_len] * len(kv_lens), kv_lens, **{"mask": "causal", "sinks": True} | fields)
    arguments = scenario.unpacked()
    if change:
        change(arguments)
    return packed(arguments) | {"num_splits": 2}


def fitted(scenario):
    """Adjust the lengths to what the scenario's mask can index."""
    q_lens, kv_lens = scenario.q_lens, scenario.kv_lens
    if scenario.mask == "tree":
        q_lens = [min(length, MOST_TREE_QUERIES) for length in q_lens]
    if scenario.mask in NEED_A_KEY_PER_QUERY:
        kv_lens = list(map(max, q_lens, kv_lens))
    return replace(scenario, q_lens=q_lens, kv_lens=kv_lens).arguments()


def awkward_length(random, most):
    """Half of the draws are within one of a multiple of 64, where tiles end."""
    if random.random() < 0.5:
        return random.randint(1, most)
    return 64 * random.randint(1, most // 64) + random.choice((-1, 0, 1))
