"""The language of programs, masks and score functions. See docs/language.md."""

from .compiler.lang import *
from .compiler.lang import __all__ as __all__
