"""Gives small calls the default schedules of other entries."""

import attnc
from attnc import _attention, _mla
from attnc._kernel import uncompiled
from attnc._recall import Recall
from attnc.kernels.schedules.entries import Variant
from attnc.tunings import store


def replace_defaults(monkeypatch, schedule_for):
    """`schedule_for` takes a problem, a target and an entry's name. Earlier calls' kernels are forgotten."""
    monkeypatch.setattr(store, "default_for", schedule_for)
    for module in (_attention, _mla):
        old = module._recall
        fresh = Recall(old._spec_type, old._trace, old._entries_type, old._kernel_type)
        monkeypatch.setattr(module, "_recall", fresh)


def paired_kernel(**fields):
    """Of depth 128, with the schedule that only long calls would get."""
    spec = attnc.Attention(head_dim=128, **fields)
    schedule = uncompiled(spec, "sm_90a")._entries.inputs(Variant.named("long+pairs"))[2]
    return attnc.compile(spec, "sm_90a", schedule)
