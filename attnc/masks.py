"""Built-in masks. See docs/api.md."""

from attnc.kernels.masks import all_of, any_of, causal, chunked, document, prefix_lm, sliding_window, tree

__all__ = ["all_of", "any_of", "causal", "chunked", "document", "prefix_lm", "sliding_window", "tree"]
