import errno
import os
import re
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import attnc
from attnc._entries import Entries
from attnc._spec import trace_spec
from attnc.commands.cli import main
from attnc.compiler.ptxas import assemble
from attnc.compiler.targets import TARGETS
from attnc.runtime.choice import Situation

from .c_programs import STRICT, needs_cc, run
from .probes import build_probes

FIELDS = "q_heads=2, kv_heads=1, head_dim=64, max_q_len=1, batch_invariant=True"
SPEC = eval(f"attnc.Attention({FIELDS})")


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def test_build_is_reproducible(tmp_path, monkeypatch, capsys):
    """The two differ in their folder, processes, hash seed and cache, which another file has filled."""
    source = f"import attnc\nsmall = attnc.Attention({FIELDS}, mask=attnc.masks.causal())"
    for place in ("first", "second"):
        (tmp_path / place).mkdir()
        (tmp_path / place / "specs.py").write_text(source)
    (tmp_path / "cache").write_text("so that nothing is cached")
    command = [
        sys.executable,
        "-m",
        "attnc",
        "build",
        "specs.py",
        "--target",
        "sm_90a",
        "-o",
        "out",
        "-j",
        "2",
    ]
    cold = os.environ | {"PYTHONHASHSEED": "1", "ATTNC_CACHE_DIR": str(tmp_path / "cache")}
    assert run(*command, cwd=tmp_path / "first", env=cold) == "out/small: 2 entries for sm_90a\n"

    monkeypatch.setenv("ATTNC_CACHE_DIR", str(tmp_path / "filled"))
    kernel = attnc.compile(eval(f"attnc.Attention({FIELDS}, mask=lambda b, h, q, k: k <= q)"), "sm_90a")
    second = tmp_path / "second"
    assert main(["build", str(second / "specs.py"), "--target=sm_90a", "-j1", "-o", str(second / "out")]) == 0
    assert "compiling: 100%" in (progress := capsys.readouterr().err) and "1/1" in progress
    kernel.save(tmp_path / "saved" / "small")
    first = contents(tmp_path / "first" / "out")
    assert len(first) == 7 and first == contents(second / "out") == contents(tmp_path / "saved")

    loaded = attnc.load(second / "out" / "small")
    assert assemble(loaded.ptx, "sm_90a").cubin == loaded.cubin


def test_loaded_bundle_is_saved_as_it_was(tmp_path):
    ids = attnc.table(name="ids", dtype="i32", ndim=1)
    spec = attnc.MLADecode(cache="fp8_token", mask=attnc.masks.document(ids))
    build_probes(tmp_path / "a", {"latent": spec}, ["sm_90a", "sm_100a"])["latent"].save(
        tmp_path / "b" / "latent"
    )
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_backward_entries_hold_all_that_the_rules_can_choose(tmp_path):
    spec = attnc.Attention(q_heads=2, kv_heads=1, head_dim=64, ragged=True, backward=True)
    kernel = build_probes(tmp_path / "a", {"trainer": spec}, ["sm_90a", "sm_100a"])["trainer"]
    kernel.save(tmp_path / "b" / "trainer")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    for target, count in (("sm_90a", 6), ("sm_100a", 4)):
        entries = Entries(spec, trace_spec(spec), TARGETS[target], None).backward()
        calls = product((1, 1000), (1, 1000, 10**6), (False, True))
        situations = (Situation(batch, 1, 1, keys, 132, ragged_keys=ragged) for batch, keys, ragged in calls)
        chosen = {entries.choose(each._asdict()).name for each in situations}
        assert chosen == set(attnc.load(tmp_path / "a" / "trainer", target=target).backward_entries)
        assert len(chosen) == count


def test_entries_hold_all_that_the_rules_can_choose(random_for):
    for draw in range(40):
        random = random_for(draw)

        def size(most, random=random):
            return int((most + 1) ** random.random())

        spec = attnc.Attention(
            q_heads=size(128) * 2,
            kv_heads=2,
            ragged=draw % 2,
            page_size=random.choice([None, 16]),
            max_q_len=random.choice([None, size(5000)]),
            batch_invariant=draw % 5 == 0,
        )
        entries = Entries(spec, trace_spec(spec), TARGETS["sm_90a"], None)
        for _ in range(300):
            batch, q_len, splits = size(10**5), size(spec.max_q_len or 10**6), random.choice([0, 0, 1, 9])
            total = size(batch * q_len) if spec.ragged else batch * q_len
            shapes = (batch, min(q_len, total), total, size(2**31 - 1) - 1, size(200), splits)
            options = (
                random.choice([1, -1]),
                bool(splits and draw % 3),
                entries.main.ragged_keys and draw > 20,
            )
            assert entries.choose(Situation(*shapes, *options)).name in entries


@needs_cc
@pytest.mark.parametrize(
    "compiler", [["cc", *STRICT], ["c++", "-xc++", "-Wall", "-Wextra", "-Werror"]], ids=["c", "c++"]
)
def test_any_names_stay_text_and_bundles_link_together(tmp_path, bundle, compiler):
    text = 'x"); */ #error injected \\\n#include <absent> ??/ %s attnc_NAME'
    table = attnc.table(name=text, dtype="f32", ndim=0)
    spec = eval(
        f"attnc.Attention({FIELDS}, score=lambda s, *_: s * table, backward=True)",
        {"attnc": attnc, "table": table},
    )
    kernels = build_probes(tmp_path, {"stdio": spec, "größe": SPEC})
    kernels["stdio"].save(odd := tmp_path / '9 "*\\\n#error')
    folders = [tmp_path / "stdio", tmp_path / "größe", odd, bundle]
    prefixes = ["attnc_stdio", "attnc_gru00f6u00dfe", "attnc_9______error", "attnc_format_1"]
    lines = ["#include <stdio.h>", *(f'#include "{name}.h"' for name in prefixes * 2), "int main(void) {"]
    lines += ["attnc_error error;"]
    lines += [f"if ({name}_open(NULL, &error)) puts(error.message);" for name in prefixes]
    (tmp_path / "main.c").write_text("\n".join([*lines, "return 0; }\n"]))
    objects = [tmp_path / f"{name}.o" for name in prefixes]
    for folder, name, output in zip(folders, prefixes, objects):
        run("cc", *STRICT, "-c", folder / f"{name}.c", "-o", output)
    includes = [word for folder in folders for word in ("-I", folder)]
    run(*compiler, *includes, tmp_path / "main.c", "-xnone", *objects, "-ldl", "-o", tmp_path / "main")
    message = ": kernel is NULL; give the address of a pointer\n"
    assert run(tmp_path / "main") == "".join(folder.name + message for folder in folders)


@pytest.mark.parametrize(
    "line, options, message",
    [
        (
            "b = Attention(score=attnc.scores.alibi([1.0] * 32))",
            [],
            'b: .*captured array, f64.32.*\n.*\n.*table.name="',
        ),
        ("b = Attention(mask=lambda b, h, q, k: 1 / 0)", [], "b: .*specs.py:4: .*ZeroDivisionError"),
        ("globals()['../b'] = a", [], "cannot name a folder"),
        ("ä = u00e4 = a", [], "would have the same name in C"),
        (
            "t = attnc.table(name='t', dtype='f32', ndim=9); b = Attention(score=lambda *_: t[(0,) * 9])",
            [],
            "9 axes",
        ),
        ("", ["-j", "0"], "--jobs is 0"),
        ("", ["-o", "specs.py/out"], "specs.py is not a folder"),
    ],
)
def test_bad_build_is_refused_before_anything_is_compiled(
    tmp_path, monkeypatch, capsys, line, options, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ATTNC_CACHE_DIR", "cache")
    Path("specs.py").write_text(f"import attnc\nfrom attnc import Attention\na = Attention()\n{line}")
    assert main(["build", "specs.py", "-o", "out", *options]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert os.listdir() == ["specs.py"]


def test_captured_array_is_not_stored_silently(tmp_path):
    spec = eval(
        f"attnc.Attention({FIELDS}, mask=mask)",
        {"attnc": attnc, "mask": attnc.masks.document(np.zeros(5, "i4"))},
    )
    with pytest.raises(attnc.Error, match='attnc.table.name="...", dtype="i32", ndim=1'):
        build_probes(tmp_path, {"documents": spec})


def test_building_again_replaces_only_the_bundle(tmp_path):
    build_probes(tmp_path / "fresh", {"a": SPEC})
    build_probes(tmp_path / "used", {"a": attnc.Attention()}, ["sm_100a", "sm_90a"])
    (tmp_path / "used" / "a" / "notes.txt").write_text("mine")
    build_probes(tmp_path / "used", {"a": SPEC})
    assert contents(tmp_path / "used") == contents(tmp_path / "fresh") | {"a/notes.txt": b"mine"}
    assert not (tmp_path / "used" / "a" / "sm_100a").exists()


@pytest.mark.parametrize("name", ["manifest.json", "attnc_a.c", "sm_90a"])
def test_a_users_file_is_never_replaced(tmp_path, name):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / name).write_text("{}")
    with pytest.raises(attnc.Error, match=f"{name} is in the way"):
        build_probes(tmp_path, {"a": SPEC})
    assert contents(tmp_path) == {f"a/{name}": b"{}"}


def test_full_disk_leaves_the_old_bundle_whole(tmp_path, monkeypatch):
    build_probes(tmp_path, {"a": SPEC})
    before, write = contents(tmp_path), Path.write_bytes

    def fill_up(path, data):
        write(path, data[:100_000])
        if len(data) > 100_000:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    for name in "ab":
        with pytest.raises(attnc.Error, match="No space left"):
            build_probes(tmp_path, {name: attnc.Attention()})
    assert contents(tmp_path) == before and os.listdir(tmp_path) == ["a"]


@pytest.mark.slow
def test_long_function_reaches_the_other_processes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ATTNC_CACHE_DIR", "cache")
    score = "lambda s, b, h, q, k: s + sum([h * 0.001 * n for n in range(300)])"
    Path("specs.py").write_text(
        f"import attnc\nlong = attnc.Attention({FIELDS}, score={score}, backward=True)"
    )
    assert main(["build", "specs.py", "-o", "out", "--target", "sm_90a", "-j", "2"]) == 0
    kernel = attnc.load("out/long")
    assert all(each.cubin.startswith(b"\x7fELF") for each in (kernel, *kernel.backward_entries.values()))
