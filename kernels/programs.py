"""Attention as whole-sequence mathematics, for one head of one sequence."""

from attnc.compiler.lang import inf, program, softmax, where
from attnc.compiler.lang.tracing import Position
from attnc.compiler.lang.value import Value


@program
def softmax_attention(q: Value, k: Value, v: Value, at: Position) -> Value:
    scores = at.score((q @ k.T) * at.scale)
    return softmax(where(at.visible, scores, -inf), sink=at.sink) @ v


@program
def latent_attention(q: Value, k: Value, k_rope: Value | None, at: Position) -> Value:
    """A key is 512 latent values, which are its value too, then 64 rotary ones.

    The rotary values are an array of their own where they are stored in another type. Their term comes first
    because terms are loaded in order, and their slot is the first to be free.
    """
    latent, rotary = k[:, :512], k[:, 512:] if k_rope is None else k_rope
    scores = at.score((q[:, 512:] @ rotary.T + q[:, :512] @ latent.T) * at.scale)
    return softmax(where(at.visible, scores, -inf), sink=at.sink) @ latent
