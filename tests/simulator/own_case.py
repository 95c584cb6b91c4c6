"""Run one of attnc's own kernels the way the foreign ones are run."""

from attnc._verify.scenario import expected_for
from attnc.errors import DeviceError
from attnc.runtime.simulation import simulating

from ..support.backends import Backend, Simulator


class OwnCase(Simulator):
    """One call of `attnc.attention`, with the interface of a foreign `Case`. One CTA takes every tile."""

    def __init__(self, target, arguments):
        super().__init__(target)
        self.arguments, self.expected, self.ptx = arguments, expected_for(arguments), None

    def surroundings(self):
        return Backend.surroundings(self)

    def launches(self, ptx=None, **options):
        def substitute(original):
            self.ptx = original
            return ptx or original

        try:
            with simulating(sm_count=1, transform=substitute, progress=False, **options) as results:
                self.check(self.arguments, self.expected)
        except DeviceError as error:
            raise error.__cause__ from None
        return results

    def run(self, ptx=None, **options):
        return self.launches(ptx, **options)[0]
