"""Built-in score functions. See docs/api.md."""

from attnc.kernels.scores import alibi, bias, relative, softcap

__all__ = ["alibi", "bias", "relative", "softcap"]
