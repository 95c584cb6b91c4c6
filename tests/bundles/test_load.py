import json
import os
import sys

import numpy as np
import pytest

import attnc
from attnc.bundles import folder as folders
from attnc.kernels.schedules import entries as rules
from attnc.runtime.simulation import simulating

from ..support.backends import Simulator, assert_right, assert_same_bits
from ..support.inputs import dense, latent
from . import first_format, second_format
from .c_programs import HERE, moved, run
from .probes import build_probes


def test_format_1_gives_the_right_result(backend, bundle):
    arguments, expected = first_format.call()
    kernel = attnc.load(bundle, **backend.options)
    with backend.surroundings():
        results = kernel(**moved(arguments, backend.put), return_lse=True, num_splits=2)
    assert_right(expected, *map(backend.get, results))


def test_format_1_refuses_the_partials_that_lack_v_scale(bundle):
    with pytest.raises(attnc.Error, match="partials lack v_scale.*build it again"):
        attnc.load(bundle)(**first_format.call()[0], num_splits=2, return_partials=True)


@pytest.mark.parametrize("stored", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_format_2_reads_a_programs_array_and_writes_both_outputs(backend, tmp_path, stored):
    if stored and backend.target not in second_format.TARGETS:
        pytest.skip("the stored bundle has no code for this target")
    folder = second_format.unpack(tmp_path) if stored else second_format.build(tmp_path, [backend.target])
    arguments, expected = second_format.call()
    with backend.surroundings():
        outs = attnc.load(folder)(**moved(arguments, backend.put))
    for right, out in zip(expected, outs, strict=True):
        assert_right(right, backend.get(out))


@pytest.mark.slow
@pytest.mark.parametrize("stored", [True, False])
def test_format_2_has_a_backward_pass_from_which_wanted_selects(backend, tmp_path, stored):
    if stored and backend.target not in second_format.TARGETS:
        pytest.skip("the stored bundle has no code for this target")
    folder = second_format.unpack(tmp_path) if stored else second_format.build(tmp_path, [backend.target])
    kernel = attnc.load(folder)
    assert list(kernel.backward_entries) == ["backward+by_head", "backward"]
    backend.check_gradients(second_format.scenario(), kernel, wanted=["k", "gates"])


def test_a_bundle_without_a_backward_pass_says_how_to_get_one(bundle):
    with pytest.raises(
        attnc.Error, match="format_1 has no backward pass; build it from a spec with backward=True"
    ):
        attnc.load(bundle).backward(*[None] * 6)


def test_pair_kernel_of_the_first_release_runs_with_a_warning(tmp_path):
    kernel, arguments = (
        attnc.load(first_format.unpack(tmp_path, "pair", "pair")),
        dense(130, 140, depth=256, heads=1),
    )
    with pytest.warns(
        RuntimeWarning, match="bundle pair .* before both CTAs .* build it again from its spec"
    ):
        Simulator("sm_100a").check(arguments, kernel=kernel)
    with simulating(omissions=()), pytest.raises(attnc.Error, match="may not have started"):
        kernel(**arguments)


def test_it_runs_with_no_compiler(bundle, tmp_path):
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["mlir", "llvm", "cuda", "nvidia", "attnc.passes", "attnc.compiler.ptxas"]))
import attnc
from attnc.commands.verify.accuracy import judge
from pathlib import Path
from tests.bundles import first_format, second_format
from tests.support.backends import Simulator

trainer = attnc.load(second_format.unpack(Path({str(tmp_path)!r})))
Simulator("sm_90a").check_gradients(second_format.scenario(), trainer, wanted=["q", "gates"])
arguments, expected = first_format.call()
print(judge(expected, attnc.load({str(bundle)!r})(**arguments)).passed)
"""
    environment = os.environ | {"PATH": "", "ATTNC_CACHE_DIR": str(tmp_path / "cache")}
    assert run(sys.executable, "-c", code, env=environment, cwd=HERE.parents[1]) == "True\n"
    assert not (tmp_path / "cache").exists()


def test_saved_mla_decode_gives_the_same_bits(backend, tmp_path):
    arguments = latent([70, 5], cache="fp8_block128", mask=None, sinks=False, heads=16)
    spec = attnc.MLADecode(heads=16, cache="fp8_block128", batch_invariant=True)
    kernel = attnc.compile(spec, backend.target)
    kernel.save(tmp_path / "latent")
    loaded = attnc.load(tmp_path / "latent")
    assert (list(loaded.entries), loaded.cubin) == (list(kernel.entries), kernel.cubin)
    assert loaded.report.registers == kernel.report.registers
    for ours, theirs in zip(backend.check(arguments, kernel=loaded), backend.run(arguments, kernel)):
        assert_same_bits(ours, theirs)


@pytest.mark.slow
def test_a_saved_kernel_walks_lists_of_tokens(backend, tmp_path):
    lists = {"cache": "fp8_flashmla_v4", "heads": 16, "indices": "slots", "extra_page_size": 2}
    attnc.compile(attnc.MLADecode(**lists, batch_invariant=True), backend.target).save(tmp_path / "lists")
    backend.check(latent([70, 5], **lists, mask=None, sinks=False), kernel=attnc.load(tmp_path / "lists"))


def test_indices_are_checked_as_by_a_compiled_kernel(bundle):
    arguments, _ = first_format.call()
    kernel = attnc.load(bundle)
    with pytest.raises(attnc.Error, match=r"<specs.py>:16: .*index 3 is outside axis 0 of tables\['bias'\]"):
        kernel(**arguments | {"tables": {"bias": first_format.BIAS[:3]}})
    with pytest.raises(attnc.Error, match="a function reads table 'bias'"):
        kernel(**arguments | {"tables": None})
    with pytest.raises(attnc.Error, match="a bundle keeps no IR"):
        kernel.ir(after="tile")


def test_a_bundle_keeps_the_rules_that_it_was_built_with(tmp_path, monkeypatch):
    from attnc import simulator

    spec, ran = attnc.Attention(q_heads=1, kv_heads=1, head_dim=64, dtype="f32"), []
    monkeypatch.setattr(simulator, "launch", lambda ptx, *_, **__: ran.append(ptx))
    monkeypatch.setattr(simulator, "encode_tensor_map", lambda **_: bytes(128))
    build_probes(tmp_path, {"before": spec})
    monkeypatch.setattr(rules, "SHORT_ROWS", 1)
    build_probes(tmp_path, {"after": spec})
    q = np.zeros((2, 8, 1, 64), np.float32)
    for name, entry in (("before", "short"), ("after", "long")):
        (kernel := attnc.load(tmp_path / name))(q, q, q)
        assert ran[-1] == kernel.entries[entry].ptx
    with pytest.raises(attnc.Error, match="build it with ragged=True"):
        kernel(q, q[0], q[0], cu_seqlens_k=[0, 3, 8])


def test_target_must_be_in_the_bundle(bundle):
    hopper, default = attnc.load(bundle, target="sm_90a"), attnc.load(str(bundle))
    assert ".target sm_90a" in hopper.ptx and ".target sm_100a" in default.ptx
    with pytest.raises(attnc.Error, match="is for sm_100a and sm_90a; build it with --target sm_80"):
        attnc.load(bundle, target="sm_80")


@pytest.mark.gpu
def test_bundle_for_another_gpu_is_refused(gpu, bundle):
    other = "sm_90a" if gpu.target == "sm_100a" else "sm_100a"
    with pytest.raises(attnc.Error, match=f"is for {other}, and q is on cuda:0"):
        attnc.load(bundle, target=other)(**moved(first_format.call()[0], gpu.put))


def flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize(
    "damage, cause",
    [
        (flip, "does not match its checksum|is not JSON"),
        (lambda data: data[: len(data) // 2], "is truncated"),
        (lambda data: b"", "is truncated"),
        (None, "is missing|has no manifest.json"),
    ],
    ids=["flipped", "truncated", "empty", "missing"],
)
def test_damage_to_any_file_is_named(bundle, damage, cause):
    paths = [path for path in bundle.rglob("*") if path.is_file()]
    assert len(paths) == 7
    for path in paths:
        whole = path.read_bytes()
        path.write_bytes(damage(whole)) if damage else path.unlink()
        with pytest.raises(attnc.Error, match=cause) as refusal:
            attnc.load(bundle)
        assert path.name in str(refusal.value)
        path.write_bytes(whole)


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"], ids=["plain", "marked"])
def test_text_files_may_be_saved_as_on_windows(bundle, start):
    clean = dict(attnc.load(bundle).entries)
    for path in bundle.rglob("*"):
        if path.is_file() and path.suffix != ".cubin":
            path.write_bytes(start + path.read_bytes().replace(b"\n", b"\r\n"))
    assert dict(attnc.load(bundle).entries) == clean


def test_a_cubin_with_converted_line_endings_is_explained(bundle):
    path = next(bundle.rglob("*.cubin"))
    path.write_bytes(path.read_bytes().replace(b"\n", b"", 1))
    with pytest.raises(attnc.Error, match=r"line endings.*\*\.cubin binary"):
        attnc.load(bundle)


def edit(bundle, change, signed=True):
    manifest = json.loads((bundle / "manifest.json").read_text())
    change(manifest)
    if signed:
        manifest["sha256"] = folders._checksum(manifest)
    (bundle / "manifest.json").write_text(json.dumps(manifest, indent=4), newline="\r\n")


def entry(manifest):
    return manifest["targets"][0]["entries"][0]


def test_manifest_may_be_formatted_again_but_not_edited(bundle):
    edit(bundle, lambda manifest: None, signed=False)
    assert attnc.load(bundle).cubin.startswith(b"\x7fELF")
    edit(bundle, lambda manifest: manifest["signature"].update(q_heads=8), signed=False)
    with pytest.raises(attnc.Error, match=r"manifest\.json does not match its checksum"):
        attnc.load(bundle)


def test_newer_format_is_refused_whatever_else_it_holds(bundle):
    (bundle / "manifest.json").write_text('{"attnc_bundle_format": 3}')
    with pytest.raises(attnc.Error, match=r"has format 3, which is newer .* upgrade attnc"):
        attnc.load(bundle)


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda m: m["files"].update({"../outside": {"bytes": 1}}), "other than files inside the folder"),
        (lambda m: entry(m).update(cubin="unlisted.cubin"), "unlisted.cubin"),
        (lambda m: entry(m).update(name="../up"), "an entry is named"),
        (lambda m: entry(m)["plan"]["launches"][0].update(threads="32"), "is malformed"),
        (lambda m: entry(m)["plan"].update(workspace_bytes="(" * 9999), "is not an expression"),
        (lambda m: m["targets"][0].update(name="sm_999"), "knows no target 'sm_999'"),
        (lambda m: m["targets"].clear(), "it has no target"),
        (lambda m: m["signature"].update(head_dim=0), "not a positive integer"),
        (lambda m: m["program"].pop("nodes"), "nodes"),
    ],
)
def test_malformed_manifest_with_a_right_checksum(bundle, change, cause):
    edit(bundle, change)
    with pytest.raises(attnc.Error, match=cause):
        attnc.load(bundle)


@pytest.mark.parametrize("place", ["plan", "rule"])
@pytest.mark.parametrize(
    "code", ["open({!r}, 'w')", "batch.__class__", "[open({!r}, 'w') for q in (1,)]", "9**9"]
)
def test_formulas_are_only_arithmetic(bundle, tmp_path, place, code):
    code = code.format(str(tmp_path / "ran"))
    if place == "plan":
        edit(bundle, lambda manifest: entry(manifest)["plan"].update(workspace_bytes=code))
    else:
        edit(bundle, lambda manifest: manifest["targets"][1]["rules"].append(["more", code]))
    with pytest.raises(attnc.Error, match="formula"):
        attnc.load(bundle)
    assert not (tmp_path / "ran").exists()


def test_something_that_is_no_bundle(bundle):
    for folder, cause in (
        (bundle.parent, f"has no manifest.json, so it is not a bundle; give one of {bundle}"),
        (bundle / "manifest.json", "is not a folder"),
        (bundle / "absent", "is not a folder"),
        (None, "folder is None"),
        ("", "folder is ''"),
    ):
        with pytest.raises(attnc.Error, match=cause):
            attnc.load(folder)
