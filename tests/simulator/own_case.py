"""Run one of attnc's own kernels the way the foreign ones are run."""

import attnc
from attnc.errors import DeviceError
from attnc.runtime.simulation import simulating

from ..support.backends import Simulator, assert_same_bits


class OwnCase:
    """One call of `attnc.attention`, in which one CTA takes every tile.

    The result is checked against float64 once. Kernels are repeatable, so later runs must give the same bits.
    """

    def __init__(self, target, arguments):
        self.target, self.arguments, self.ptx = target, {**arguments, "num_splits": 1}, None
        self.expected = Simulator(target).check(self.arguments)

    def run(self, ptx=None, **options):
        def substitute(original):
            self.ptx = original
            return ptx or original

        try:
            with simulating(sm_count=1, transform=substitute, progress=False, **options) as results:
                outputs = attnc.attention(**self.arguments, return_lse=True, target=self.target)
        except DeviceError as error:
            raise error.__cause__ from None
        for output, expected in zip(outputs, self.expected):
            assert_same_bits(output, expected)
        return results[0]
