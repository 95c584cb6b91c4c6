"""Attention as whole-sequence mathematics, for one head of one sequence."""

from ..compiler.lang import inf, program, softmax, where
from ..compiler.lang.operands import Operand
from ..compiler.lang.tracing import Position
from ..compiler.lang.value import Value


@program
def softmax_attention(q: Operand, k: Operand, v: Operand, at: Position) -> Value:
    scores = at.score((q @ k.T) * at.scale)
    return softmax(where(at.visible, scores, -inf), sink=at.sink) @ v


@program
def latent_attention(q: Operand, k: Operand, k_rope: Operand | None, at: Position) -> Value:
    """A key is 512 latent values, which are its value too, then 64 rotary ones.

    The rotary values are an array of their own where they are stored in another type.
    """
    products = q @ k.T if k_rope is None else q[:, :512] @ k.T + q[:, 512:] @ k_rope.T
    scores = at.score(products * at.scale)
    return softmax(where(at.visible, scores, -inf), sink=at.sink) @ k[:, :512]
