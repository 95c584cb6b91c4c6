"""Attention as whole-sequence mathematics, for one head of one sequence."""

from attnc.compiler.lang import inf, program, sigmoid, softmax, where
from attnc.compiler.lang.tracing import Position, self_contained
from attnc.compiler.lang.value import Value


@program
def softmax_attention(q: Value, k: Value, v: Value, at: Position) -> Value:
    scores = at.score((q @ k.T) * at.scale)
    return softmax(where(at.visible, scores, -inf), sink=at.sink) @ v


@program
def latent_attention(q: Value, latent: Value, rotary: Value | None, at: Position) -> Value:
    """A key is its latent values, which are its value too, then any rotary ones.

    The rotary values are an array of their own where they are stored in another type. Their term comes first
    because terms are loaded in order, and their slot is the first to be free.
    """
    width = latent.shape[1]
    product = q @ latent.T if rotary is None else q[:, width:] @ rotary.T + q[:, :width] @ latent.T
    return weighted_latent(product, latent, at)


def weighted_latent(product: Value, latent: Value, at: Position) -> Value:
    scores = at.score(product * at.scale)
    return softmax(where(at.visible, scores, -inf), sink=at.sink) @ latent


def _with_sink_outside(q: Value, k: Value, v: Value, at: Position) -> tuple[Value, Value, Value]:
    """Return the output, the scores, and an LSE that leaves out the sink, as FlashMLA's does."""
    scores = where(at.visible, at.score((q @ k.T) * at.scale), -inf)
    out, lse = softmax(scores) @ v, scores.logsumexp(-1, keepdims=True)
    return out if at.sink is None else out * where(lse == -inf, 0.0, sigmoid(lse - at.sink)), scores, lse


@self_contained
def sink_outside_lse(q: Value, k: Value, v: Value, at: Position) -> Value:
    return _with_sink_outside(q, k, v, at)[0]


@self_contained
def with_row_statistics(q: Value, k: Value, v: Value, at: Position) -> tuple[Value, Value, Value]:
    """The output, the highest score, and an LSE that is +inf where there is no key."""
    out, scores, lse = _with_sink_outside(q, k, v, at)
    return out, scores.detach().max(-1, keepdims=True), where(lse == -inf, inf, lse)
