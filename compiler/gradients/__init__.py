"""Differentiation, from a program's graph to the graphs of other programs. It imports no MLIR.

`sweep.py` derives the gradients as whole-sequence mathematics, by `rules.py`. `stages.py` cuts that into
programs that each stream one axis at most, and the ordinary pipeline compiles those.
"""
