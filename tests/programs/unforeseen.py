"""Programs as researchers write them. The default schedules were made without a look at these."""

import numpy as np

from attnc.commands.verify.programs import PERIOD, ProgramTwins
from attnc.lang import concat, exp, inf, log, maximum, relu, rsqrt, sigmoid, softmax, sqrt, tanh, where


def scores(q, k, at):
    return at.score((q @ k.T) * at.scale)


def weights(s, at):
    return softmax(where(at.visible, s, -inf), sink=at.sink)


def attend(q, k, v, at):
    return weights(scores(q, k, at), at) @ v


def squared_length(x):
    return (x * x).sum(-1, keepdims=True)


def doubled(q, k, v, at, t):
    return (weights(scores(q * 2, k, at), at) * 2) @ v


def added_twice(q, k, v, at, t):
    kept = where(at.visible, scores(q, k, at), 0.0)
    return kept @ v + kept @ v


def by_position_only(q, k, v, at, t):
    return where(at.visible, at.score(exp(at.key * -0.05 + 0 * at.query)), 0.0) @ v


def middle_values(q, k, v, at, t):
    return attend(q, k, v[:, 32:64], at)


def odd_slices(q, k, v, at, t):
    return attend(q[:, 8:48], k[:, 24:64], v[:, 8:24], at)


def distance(q, k, v, at, t):
    squares = squared_length(q) - 2 * (q @ k.T) + squared_length(k).T
    return weights(at.score(-squares * at.scale / 4), at) @ v


def retention(q, k, v, at, t):
    decay = exp(-abs(at.query - at.key) * t.rates[at.head] / 8)
    out = where(at.visible, scores(q, k, at) * decay, 0.0) @ v
    return out * rsqrt((out * out).mean(-1, keepdims=True) + 1e-3)


def softpick(q, k, v, at, t):
    shifted = where(at.visible, exp(scores(q, k, at)) - 1, 0.0)
    return (relu(shifted) / (abs(shifted).sum(-1, keepdims=True) + 1e-3)) @ v


def entropy(q, k, v, at, t):
    s = scores(q, k, at)
    p = weights(s, at)
    total = where(at.visible, exp(s), 0.0).sum(-1, keepdims=True)
    return p @ v, log(total + 1) - (p * s).sum(-1, keepdims=True)


def variance(q, k, v, at, t):
    p = weights(scores(q, k, at), at)
    mean = p @ v
    return mean, sqrt(maximum(p @ (v * v) - mean * mean, 0.0) + 0.5)


def local_and_global(q, k, v, at, t):
    s = scores(q, k, at)
    near = softmax(where(at.visible & (at.query - at.key < 20), s, -inf)) @ v
    gate = sigmoid((q * t.gain).mean(-1, keepdims=True) * 8)
    return gate * near + (1 - gate) * (weights(s, at) @ v)


def partly_rotated(q, k, v, at, t):
    cos, sin = t.cos[at.query % PERIOD], t.sin[at.query % PERIOD]
    a, b = q[:, :16], q[:, 16:32]
    return attend(concat([a * cos - b * sin, b * cos + a * sin, q[:, 32:]]), k, v, at)


def layer_norms(q, k, v, at, t):
    def normalized(x):
        centred = x - x.mean(-1, keepdims=True)
        return centred * rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * t.gain

    return attend(normalized(q), normalized(k), v, at)


def laser(q, k, v, at, t):
    return log(attend(q, k, exp(v), at) + 1)


def gated_by_query(q, k, v, at, t):
    half = q.shape[-1] // 2
    return attend(q[:, :half], k[:, :half], v[:, :half], at) * sigmoid(q[:, half:])


def product_of_scores(q, k, v, at, t):
    return weights(scores(q, k, at) * tanh((q @ v.T) * at.scale), at) @ v


def by_value_length(q, k, v, at, t):
    return (weights(scores(q, k, at), at) * rsqrt(squared_length(v) + 1).T) @ v


def three_temperatures(q, k, v, at, t):
    s = scores(q, k, at)
    return sum(weights(s * heat, at) @ v for heat in (0.5, 1.0, 2.0))


def clipped(q, k, v, at, t):
    s = scores(q, k, at)
    return weights(where(s > 3, 3.0, s), at) @ (v * t.gain)


def softmax_by_hand(q, k, v, at, t):
    s = where(at.visible, scores(q, k, at), -inf)
    terms = exp(s - s.max(-1, keepdims=True))
    return (terms / terms.sum(-1, keepdims=True)) @ v


UNFORESEEN = {
    function.__name__: function
    for function in (
        *(doubled, added_twice, by_position_only, middle_values, odd_slices, distance, retention, softpick),
        *(entropy, variance, local_and_global, partly_rotated, layer_norms, laser, gated_by_query),
        *(product_of_scores, by_value_length, three_temperatures, clipped, softmax_by_hand),
    )
}


def with_program(arguments, function):
    heads, depth = arguments["q"].shape[-2:]
    random = np.random.default_rng(0)
    angles = random.uniform(0, 6, (PERIOD, 16))
    tables = {
        "rates": random.uniform(0.1, 1, heads),
        "gain": random.uniform(0.5, 1.5, depth),
        "cos": np.cos(angles),
        "sin": np.sin(angles),
    }
    return arguments | {
        "program": ProgramTwins(function, {n: x.astype(np.float32) for n, x in tables.items()})
    }
