"""Why weakening some waits and fences changes nothing, judged from the unchanged kernel's trace alone."""

from collections import defaultdict

TENSOR_ACCESSES = ("tcgen05.ld", "tcgen05.st", "tcgen05.mma", "tcgen05.cp")
WORK = (*TENSOR_ACCESSES, "wgmma.mma_async", "cp.async.bulk.tensor", "st.", "mbarrier.arrive")
# A trace has no addresses, so it cannot prove this reason. The test bounds how many mutants it excuses.
IMPLIED = "implied"


def comes_before(opcodes, wanted, blocking):
    """Whether `opcodes` reaches one that starts with `wanted` before any that starts with `blocking`."""
    return next((opcode for opcode in opcodes if opcode.startswith((wanted, *blocking))), "").startswith(
        wanted
    )


def _only_read(earlier):
    """Whether the warp has read shared memory since its last wait, and has not written it."""
    wait = "mbarrier.try_wait"
    has_read = any(comes_before(earlier, read, (wait,)) for read in ("ld.shared", "ldmatrix"))
    return has_read and comes_before(earlier, wait, ("st.", "stmatrix", "cp.async"))


def reason(opcode, earlier, later):
    """`earlier` and `later` are what the warp executes around `opcode`, nearest first."""
    if "fence" in opcode and not any(other.startswith(WORK) for other in earlier):
        return "setup"
    if opcode.startswith(("mbarrier", "tcgen05.fence", "barrier.cluster.arrive")) and not any(
        other.startswith(WORK) for other in later
    ):
        return "teardown"
    if opcode.startswith("tcgen05.fence::after") and comes_before(later, opcode, TENSOR_ACCESSES):
        return "repeated"
    if opcode.startswith("tcgen05.wait::ld") and comes_before(
        later, opcode, ("tcgen05.st", "tcgen05.fence::before")
    ):
        return "repeated"
    if opcode.startswith("fence.proxy.async") and _only_read(earlier):
        return "read"
    if opcode.startswith("wgmma.fence") and comes_before(earlier, opcode, ("wgmma.wait_group",)):
        return "repeated"
    if opcode.startswith("wgmma.commit") and comes_before(later, opcode, ("wgmma.wait_group",)):
        return IMPLIED
    if opcode.startswith("wgmma.fence") and comes_before(earlier, "wgmma.wait_group", ("wgmma.mma", "ex2")):
        return IMPLIED
    # Nothing reads the result yet, and the operand's slot is refilled after one that is released later.
    if opcode.startswith(("wgmma.commit", "wgmma.wait")) and comes_before(later, "wgmma.mma", ("ex2", "st.")):
        return IMPLIED
    if opcode.startswith("tcgen05.wait::st") and not comes_before(earlier, "tcgen05.st", (opcode,)):
        return "repeated"
    if opcode.startswith("tcgen05.fence::after") and comes_before(later, "tcgen05.mma", TENSOR_ACCESSES):
        return IMPLIED
    # Between the reads of two accumulators, which the MMAs hand over together and take back together.
    if opcode.startswith(("tcgen05.fence", "tcgen05.wait::ld")) and all(
        comes_before(side, "tcgen05.ld", ("tcgen05.st", "tcgen05.mma")) for side in (earlier, later)
    ):
        return IMPLIED
    # Between two pieces of a held operand. The MMAs wait for all of them before the first is read.
    if opcode.startswith(("tcgen05.fence", "tcgen05.wait::st")) and all(
        comes_before(side, "tcgen05.st", ("tcgen05.ld", "tcgen05.mma")) for side in (earlier, later)
    ):
        return IMPLIED
    return None


def explain(mutant, trace):
    """The reasons from docs/verification.md, if one applies each time the deleted statement runs."""
    warps = defaultdict(list)
    for moment in trace.moments:
        warps[moment.cta, moment.warp].append((moment.ptx_line, min(moment.opcodes)))
    reasons = set()
    for executed in warps.values():
        opcodes = [opcode for _, opcode in executed]
        for position, statement in enumerate(executed):
            if statement == (mutant.line, mutant.opcode):
                reasons.add(reason(mutant.opcode, opcodes[:position][::-1], opcodes[position + 1 :]))
    return (
        None if mutant.change not in ("delete", "relax") or None in reasons else " or ".join(sorted(reasons))
    )
