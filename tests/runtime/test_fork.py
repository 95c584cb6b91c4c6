"""A child that is forked while another thread is inside attnc can still use it."""

import subprocess
import sys

import pytest

FORKS = """
import os, signal, threading, time
import attnc
from attnc.compiler.cache import compiling
from attnc._spec import trace_spec

inside, forked, finished = threading.Event(), threading.Event(), []

def compiles():
    with compiling:
        inside.set()
        time.sleep(0.1)
        finished.append(True)

def waits_for_the_fork():
    with compiling:
        inside.set()
        forked.wait()

def traces():
    trace_spec(attnc.Attention(mask=lambda b, h, i, j: (inside.set(), forked.wait(), i > j)[-1]))

def uses_attnc():
    with compiling:
        trace_spec(attnc.Attention(mask=lambda b, h, i, j: i > j))
    os._exit(len(finished))

compiling.patience = {patience}
threading.Thread(target={other}).start()
inside.wait()
if not (child := os.fork()):
    signal.alarm(20)
    threading.Thread(target=uses_attnc).start()
    signal.pause()
forked.set()
with compiling:
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.parametrize(
    ("other", "patience", "finished"),
    [("compiles", 60, 1), ("waits_for_the_fork", 0.01, 0), ("traces", 60, 0)],
)
def test_fork(other, patience, finished):
    code = FORKS.format(other=other, patience=patience)
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert run.stdout == f"{finished}\n", run.stderr
