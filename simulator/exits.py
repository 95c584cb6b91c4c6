"""What must be over when a CTA exits. The next CTA on its SM inherits its memories."""

from __future__ import annotations

import numpy as np

from .errors import Race, TensorMemoryFault
from .machine import STAY_FOR_PEERS, Cta
from .ordering import DONE, REACHED


def check_exit(cta: Cta) -> None:
    if "tensor" in vars(cta):
        for columns, place in cta.tensor.allocations.values():
            raise TensorMemoryFault(f"the CTA exits with these {columns} columns still allocated").at(place)
    # What only another CTA knows does not hold this one back.
    known = np.maximum.reduce([warp.clock for warp in cta.warps])
    late = [each.place for each in cta.visits.values() if known[REACHED, each.agent.index] < each.tick]
    late += filter(None, (barrier.unseen_remote_arrival(known) for barrier in cta.shared.barriers.values()))
    for place in late:
        raise Race(
            f"this needs CTA {cta.rank} of the cluster, which may have exited\n  help: {STAY_FOR_PEERS}"
        ).at(place)
    for log in (cta.shared.writes, cta.shared.reads):
        for access in log.outstanding(known[DONE]):
            owner = "the CTA" if access.place.cta == cta.index else f"CTA {cta.rank} of the cluster"
            raise Race(
                f"{owner} exits while this may still be using its shared memory\n"
                f"  help: {access.agent.remedy}"
            ).at(access.place)
    if "producer_tail" in cta.cluster.grid.omissions:
        return
    for barrier in cta.shared.barriers.values():
        if issued := barrier.unseen_arrival(known[REACHED]):
            raise Race(
                f"the CTA exits while this may still arrive on {barrier.name}\n"
                "  help: wait for that phase before exiting"
            ).at(issued)
