from pathlib import Path

import numpy as np

from attnc.commands.tune.job import Job, Request

SPECS = Path(__file__).with_name("specs.py")
IDS = np.arange(400, dtype=np.int32) // 70


def request(name, batch=2, q_len=None, kv_lens=(150,), target="sm_90a", backward=False, **tables):
    return Request(f"{SPECS}:{name}", batch, q_len, kv_lens, target, 132, tables, backward)


def job(name, **options):
    return Job(request(name, **options))


def saved_ids(folder):
    np.save(folder / "ids.npy", IDS)
    return str(folder / "ids.npy")
