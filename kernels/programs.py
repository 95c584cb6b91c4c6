"""Attention as whole-sequence mathematics, for one head of one sequence."""

from ..compiler.lang import inf, program, softmax, where
from ..compiler.lang.operands import Operand
from ..compiler.lang.tracing import Position
from ..compiler.lang.value import Value


@program
def softmax_attention(q: Operand, k: Operand, v: Operand, at: Position) -> Value:
    scores = at.score((q @ k.T) * at.scale)
    return softmax(where(at.visible, scores, -inf), sink=at.sink) @ v
