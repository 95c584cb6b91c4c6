"""Seeded random calls from all that the manual allows, each checked against float64.

To test a new argument or field, declare one option in `spec_options.py` or `call_options.py`.
"""

from . import call_options, gradient_options, spec_options

__all__ = ["call_options", "gradient_options", "spec_options"]
