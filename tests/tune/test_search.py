"""The moves, the climb and the verdict, with a scripted compiler and clock; and the workers."""

import dataclasses
import functools
import os
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

import attnc
from attnc.commands.tune import moves
from attnc.commands.tune.compiling import Compilers
from attnc.commands.tune.job import Job
from attnc.commands.tune.judges import Stopwatch
from attnc.commands.tune.report import describe, ranking
from attnc.commands.tune.search import Lead, Search
from attnc.commands.tune.trials import Trials
from attnc.commands.worker import CallFailed, Worker
from attnc.compiler import cache

from .jobs import job, request

JOBS = [(name, target) for name in ("causal", "decode", "latent") for target in ("sm_90a", "sm_100a")]


def kernel_of(schedule):
    """The tile order changes nothing in this compiler's code."""
    code = repr(schedule.replace(tile_order="by_head"))
    return SimpleNamespace(cubin=code, plan=None, report=SimpleNamespace(schedule=schedule))


def scripted_compile(choices):
    return [
        next((kernel_of(s) for s in schedules if s.key_rows <= 128), "too large") for schedules in choices
    ]


class ScriptedGpu:
    """Smaller key tiles and a static queue each gain 10%. Two CTAs crash, and a threshold of 0 is wrong."""

    def call(self, method, schedules, rounds=None, *, seconds):
        if method == "fault_of":
            return None if schedules.rescale_threshold else "out is wrong"
        if any(schedule.ctas == 2 for schedule in schedules):
            raise CallFailed("its process died")
        return [[self.seconds(schedule)] * rounds for schedule in schedules]

    def seconds(self, schedule):
        gains = [schedule.key_rows == 64, schedule.work_queue == "static", not schedule.rescale_threshold]
        return 1e-3 * 0.9 ** sum(gains)


def climbed(gpu, most=200):
    tuned = job("causal")
    search = Search(kernel_of(tuned.default))
    stopwatch = Stopwatch(gpu, search, lambda progress: None)
    search.climb(lambda schedule: moves.moves_from(schedule, tuned), scripted_compile, stopwatch, most)
    return tuned.default, search, *stopwatch.winner()


def test_gains_are_combined_and_failures_are_survived_and_never_win():
    default, search, winner, verdict = climbed(ScriptedGpu())
    assert (winner.schedule.key_rows, winner.schedule.work_queue) == (64, "static")
    assert (winner.schedule.ctas, winner.schedule.rescale_threshold) == (1, default.rescale_threshold)
    assert verdict.startswith("81.0% of the default's 1000.0 us")
    text = ranking(search, "Time")
    assert "FAILED rescale_threshold=0.0, guess_maximum=False: out is wrong" in text
    assert "its process died" in text
    assert search.refused and "| 1.000 | the default |" in text
    assert all(each.schedule.tile_order == default.tile_order for each in search.candidates)


def test_a_lucky_first_time_does_not_win():
    class Lucky(ScriptedGpu):
        def call(self, method, schedules, rounds=None, *, seconds):
            self.is_final = rounds != 1
            return super().call(method, schedules, rounds, seconds=seconds)

        def seconds(self, schedule):
            return 1e-3 if self.is_final else super().seconds(schedule)

    *_, winner, verdict = climbed(Lucky())
    assert winner is None and "100.0%" in verdict


def test_the_budget_is_kept():
    assert len(climbed(ScriptedGpu(), most=5)[1].candidates) == 1 + 5


@pytest.mark.parametrize(
    ("seconds", "default", "clear"),
    [
        ([97, 97.5, 97], [100, 100, 100], True),
        ([97, 102, 107], [100, 105, 110], True),  # the clock drifts for both
        ([99.5, 99.5, 99.5], [100, 100, 100], False),
        ([93, 97, 101], [100, 100, 100], False),
        ([110, 110, 110], [100, 100, 100], False),
    ],
)
def test_a_gain_must_exceed_the_noise(seconds, default, clear):
    assert Lead.of(seconds, default).is_clear == clear


def test_with_no_times_single_changes_come_before_pairs():
    tuned = job("causal")
    search, singles = Search(kernel_of(tuned.default)), moves.moves_from(tuned.default, tuned)
    search.spread(lambda schedule: moves.moves_from(schedule, tuned), scripted_compile, 60)
    near = {schedule for move in singles for schedule in move.schedules}
    is_single = [each.schedule in near for each in search.candidates[1:]]
    assert len(is_single) == 60 and all(is_single[:15]) and not any(is_single[-15:])


def test_moves_vary_every_field_that_is_not_fixed():
    varied = set()
    for name, target in JOBS:
        tuned = job(name, kv_lens=(1024,), target=target)
        for move in moves.moves_from(tuned.default, tuned):
            for schedule in move.schedules:
                assert (schedule.split_keys, schedule.fp8_mma) == (
                    tuned.default.split_keys,
                    tuned.default.fp8_mma,
                )
                assert describe(schedule, tuned.default) != "the default" or schedule is not move.schedules[0]
                fields = dataclasses.fields(schedule)
                varied |= {
                    f.name for f in fields if getattr(schedule, f.name) != getattr(tuned.default, f.name)
                }
    assert varied >= {*moves._WITH_RULES, *moves._VALUES, "roles", "rings", "lagging", "take_turns"}


@pytest.mark.slow
@pytest.mark.parametrize(("target", "name"), [("sm_90a", "query_rows=128"), ("sm_100a", "row_tiles=1")])
def test_a_move_that_changes_the_roles_gives_budgets_that_compile(target, name):
    tuned = job("causal", target=target)
    (move,) = (move for move in moves.moves_from(tuned.default, tuned) if move.name == name)
    assert attnc.compile(tuned.spec, target, move.schedules[0]).report.spill_bytes == 0


@pytest.mark.slow
@pytest.mark.parametrize(("name", "target"), JOBS)
def test_random_moves_give_right_kernels(name, target, random_for):
    trials = Trials(request(name, kv_lens=(270 if name == "causal" else 530,), target=target), None)
    tuned = trials._job
    search = Search(cache.load_or_compile(tuned.problem, tuned.target, tuned.default))
    choices = moves.moves_from(tuned.default, tuned)
    random_for(f"{name} {target}").shuffle(choices)
    with closing(Compilers(tuned, 1)) as compilers:
        tried = search.try_moves(choices, compilers.compile, 3)
    faults = {each.move: trials.fault_of(each.schedule) for each in tried}
    assert list(faults.values()) == [None] * 3, faults


@pytest.mark.slow
def test_a_deep_graph_reaches_a_worker(tmp_path):
    (tmp_path / "deep.py").write_text(
        "import functools, attnc\n"
        "deep = attnc.Attention(score=lambda s, *at: functools.reduce(lambda s, n: s * s - n, range(900), s))"
    )
    tuned = Job(dataclasses.replace(request("any"), spec=str(tmp_path / "deep.py")))
    with closing(Compilers(tuned, 1)) as compilers:
        (refusal,) = compilers.compile([[tuned.default.replace(roles=tuned.default.roles[:1])]])
    assert "plan" in refusal


@pytest.mark.parametrize(
    ("method", "argument", "words"),
    [
        ("fail", "x", "ValueError: invalid literal"),
        ("die", 9, "died with status 9"),
        ("hang", 60, "no result"),
    ],
)
def test_a_worker_starts_again_after_a_failure(method, argument, words):
    methods = {"fail": int, "die": os._exit, "hang": time.sleep, "process": os.getpid}
    with closing(Worker(functools.partial(SimpleNamespace, **methods))) as worker:
        first = worker.call("process", seconds=60)
        with pytest.raises(CallFailed, match=words):
            worker.call(method, argument, seconds=0.1 if method == "hang" else 60)
        assert worker.call("process", seconds=60) != first
        with pytest.raises(ProcessLookupError):
            os.kill(first, 0)


def test_a_ring_is_named_by_a_step_that_the_schedule_has():
    default = attnc.Schedule(64, 64, (attnc.Schedule.Role("math", 4, ("narrow",)),))
    deeper = default.replace(rings=(attnc.Schedule.Ring(("widen.k", "narrow"), 3),))
    assert describe(deeper, default) == "narrow in 3 slots"
