"""A program that nobody foresaw gets a default schedule that works."""

import pytest

from ..support.inputs import sequences
from .unforeseen import UNFORESEEN, with_program


@pytest.mark.sample(1, divided=True)
@pytest.mark.parametrize("name", UNFORESEEN)
def test_program(backend, name):
    backend.check_program(with_program(sequences([70, 9], [100, 30], mask="causal"), UNFORESEEN[name]))
