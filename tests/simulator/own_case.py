"""Run one of attnc's own kernels the way the foreign ones are run."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

import attnc
from attnc import simulator
from attnc.errors import DeviceError
from attnc.kernels import backward
from attnc.runtime.simulation import simulating

from ..support.backends import Simulator, assert_same_bits
from ..support.inputs import sequences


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


class BackwardCase:
    """The launch of a causal backward pass that holds keys, on one CTA. Hopper's makes dQ too.

    The gradients are checked against float64 once. Later runs skip the other launches, start from the same
    workspace and must write the same bits: one CTA adds to dQ in one order.
    """

    def __init__(self, target, q_lens, kv_lens, depth, ragged):
        self.target, self.ptx, self.before, self.after = target, None, None, None
        fields = {"q_heads": 2, "kv_heads": 1, "head_dim": depth, "ragged": ragged, "backward": True}
        kernel = attnc.compile(attnc.Attention(mask=attnc.masks.causal(), **fields), target)
        with mock.patch.object(backward, "LONG_FROM", 0):
            assert ("backward+fused+by_head" in kernel.backward_entries) == (target == "sm_90a")
        self.workspace, self._backward = np.zeros(1 << 22, np.uint8), kernel.backward
        # The first sequence's queries see all its keys.
        offsets = [kv_lens[0], *[0] * (len(q_lens) - 1)]
        arguments = sequences(q_lens, kv_lens, depth=depth, ragged=ragged, mask="causal", q_offset=offsets)
        with mock.patch.object(kernel, "backward", self._record):
            OneCluster(target, 1).check_gradients(arguments, kernel, workspace=self.workspace)

    def _record(self, *arrays, **keywords):
        def launch(ptx, function, **options):
            if not _holds_keys(function):
                return real(ptx, function, **options)
            assert self.ptx is None, "several launches hold keys"
            self.ptx, self.before = ptx, self.workspace.copy()
            result = real(ptx, function, **options)
            self.after = self.workspace.copy()
            return result

        self._call, real = (arrays, keywords), simulator.launch
        with mock.patch.object(simulator, "launch", launch):
            return self._backward(*arrays, **keywords)

    def run(self, ptx=None, **options):
        def launch(original, function, **given):
            if _holds_keys(function):
                self.workspace[:] = self.before
                return real(ptx or original, function, **given)
            return None

        backend, real = OneCluster(self.target, 1, transform=lambda ptx: ptx, **options), simulator.launch
        try:
            with backend.surroundings(), mock.patch.object(simulator, "launch", launch):
                self._backward(*self._call[0], **self._call[1])
        except DeviceError as error:
            raise error.__cause__ from None
        assert np.array_equal(self.workspace, self.after)  # which has each head's dK and dV
        (result,) = filter(None, backend.results)
        return result


def _holds_keys(function):
    return function.rstrip("0123456789") == "key_sums"


def backward_case(target, depth=128):
    """Whole tiles: enough of queries to lap their rings and, on Hopper, two of keys that add to one dQ."""
    # Hopper's is ragged as other tests compile that kernel.
    return BackwardCase(
        target, [320, 10], [256 if target == "sm_90a" else 128, 10], depth, target == "sm_90a"
    )
