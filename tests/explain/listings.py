"""Machine code written by hand, in nvdisasm's form."""

from attnc.commands.explain import sass

WAIT = "SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R0"
ARRIVE = "SYNCS.ARRIVE.TRANS64.A1T0 RZ, [UR4+0x8], RZ"


def section(name, lines):
    rows = (line if line.endswith(":") else f"  /*0000*/  {line} ;" for line in lines)
    return "\n".join([f'\t.section\t.text.{name},"ax",@progbits', *rows, ""])


def code(*lines):
    return sass.main_function(section("attention", lines))
