"""Run one of attnc's own kernels the way the foreign ones are run."""

from contextlib import contextmanager

from attnc.errors import DeviceError
from attnc.runtime.simulation import simulating

from ..support.backends import Simulator, assert_same_bits


class OneCluster(Simulator):
    """A GPU with room for one cluster, which therefore takes every tile."""

    def __init__(self, target, ctas, **launch_options):
        super().__init__(target)
        self.launch_options, self.results = {"sm_count": ctas, "progress": False, **launch_options}, None

    @contextmanager
    def surroundings(self):
        with simulating(**self.launch_options) as self.results:
            yield


class OwnCase:
    """One call of `attnc.attention`, or of a compiled `kernel`.

    The result is checked against float64 once. Kernels are repeatable, so later runs must give the same bits.
    """

    def __init__(self, target, arguments, kernel=None, ctas=1):
        self.target, self.kernel, self.ctas, self.ptx = target, kernel, ctas, None
        self.arguments = {"num_splits": 1, **arguments}
        self.expected = OneCluster(target, ctas).check(self.arguments, kernel=kernel)

    def run(self, ptx=None, **options):
        """Return the `Result` of the launch that uses the tensor cores. Others plan and combine."""

        def substitute(original):
            self.ptx = original
            return ptx or original

        backend = OneCluster(self.target, self.ctas, transform=substitute, **options)
        try:
            outputs = backend.run(self.arguments, self.kernel)
        except DeviceError as error:
            raise error.__cause__ from None
        for output, expected in zip(outputs, self.expected):
            assert_same_bits(output, expected)
        (result,) = (result for result in backend.results if result.forms)
        return result
