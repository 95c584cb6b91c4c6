"""Reads and writes a bundle's folder, in which the manifest vouches for itself and for every other file."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
from codecs import BOM_UTF8
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from attnc.errors import ArgumentError, shown

FORMAT = 2
MANIFEST = "manifest.json"
FORMAT_KEY = "attnc_bundle_format"
_INSIDE = re.compile(r"(\w+/)?\w[\w+.]*", re.ASCII)
_LARGEST_MANIFEST = 2**28


def as_path(folder: object) -> Path:
    text = os.fspath(folder) if isinstance(folder, os.PathLike) else folder
    if not isinstance(text, str) or not text or "\0" in text:
        raise ArgumentError(f"folder is {shown(folder)}; give the path of a bundle's folder")
    return Path(text)


def corrupt(folder: Path, reason: str) -> ArgumentError:
    return ArgumentError(f"the bundle {folder} is corrupt: {reason}; copy or build it again")


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()


def _checksum(manifest: Mapping[str, Any]) -> str:
    """Of the values, so that other line endings or indentation do no harm."""
    values = {key: value for key, value in manifest.items() if key != "sha256"}
    return _digest(json.dumps(values, sort_keys=True, separators=(",", ":")).encode())


def read(folder: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return the manifest and each file that it lists, all of them checked."""
    try:
        manifest = _read_manifest(folder)
        return manifest, {name: _read_file(folder, name, file) for name, file in manifest["files"].items()}
    except OSError as error:
        raise ArgumentError(
            f"{error.filename or folder} cannot be read ({error.strerror}); check its permissions"
        ) from error


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        inner = sorted(str(found.parent) for found in folder.glob(f"*/{MANIFEST}"))
        cause = f"has no {MANIFEST}" if folder.is_dir() else "is not a folder"
        remedy = f"give one of {', '.join(inner)}" if inner else "give a folder that `attnc build` wrote"
        raise ArgumentError(f"{folder} {cause}, so it is not a bundle; {remedy}")
    if path.stat().st_size > _LARGEST_MANIFEST:
        raise corrupt(folder, f"{MANIFEST} has more than {_LARGEST_MANIFEST} bytes")
    try:
        manifest = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise corrupt(folder, f"{MANIFEST} is truncated, or is not JSON ({error})") from None
    version = manifest.get(FORMAT_KEY) if isinstance(manifest, dict) else None
    if type(version) is not int or version < 1:
        raise corrupt(folder, f"{MANIFEST} has no {FORMAT_KEY}")
    if version > FORMAT:
        raise ArgumentError(
            f"the bundle {folder} has format {version}, which is newer than this attnc's format {FORMAT}; "
            "upgrade attnc, or build the bundle again with this release"
        )
    if manifest.get("sha256") != _checksum(manifest):
        raise corrupt(folder, f"{MANIFEST} does not match its checksum")
    files = manifest.get("files")
    if not isinstance(files, dict) or not all(
        _INSIDE.fullmatch(name) and isinstance(file, dict) and type(file.get("bytes")) is int
        for name, file in files.items()
    ):
        raise corrupt(folder, f"{MANIFEST} lists something other than files inside the folder")
    return dict(manifest)


def _read_file(folder: Path, name: str, listed: Mapping[str, Any]) -> bytes:
    path = folder / name
    if not path.is_file():
        raise corrupt(folder, f"{name} is missing")
    size, contents = path.stat().st_size, b""
    if size <= 2 * listed["bytes"] + len(BOM_UTF8):
        contents = path.read_bytes()
        # Git and editors on Windows save text with these, and attnc writes neither.
        for original in (contents, re.sub(rb"\r\n?", b"\n", contents.removeprefix(BOM_UTF8))):
            if _digest(original) == listed.get("sha256"):
                return original
    if size == listed["bytes"]:
        raise corrupt(folder, f"{name} does not match its checksum")
    state = "truncated" if size < listed["bytes"] else "too long"
    reason = f"{name} is {state}, with {size} bytes for {listed['bytes']}"
    if name.endswith(".cubin") and abs(size - listed["bytes"]) <= contents.count(b"\n"):
        reason += " (if Git converted its line endings, add `*.cubin binary` to .gitattributes)"
    elif not name.endswith(".cubin"):
        reason += " (if a formatter or a commit hook edited it, make that skip the bundle)"
    raise corrupt(folder, reason)


def check_destination(folder: Path) -> Collection[str]:
    """Refuse a folder that cannot take a bundle. Return the files of the bundle that is there now."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
        raise ArgumentError(f"{nearest} is not a folder that can be written; choose another for the bundle")
    if not os.path.lexists(folder / MANIFEST):
        return ()
    try:
        return [MANIFEST, *_read_manifest(folder)["files"]]
    except (ArgumentError, OSError):
        raise _in_the_way(folder / MANIFEST) from None


def _in_the_way(path: Path) -> ArgumentError:
    return ArgumentError(
        f"{path} is in the way, and is not part of a bundle that this attnc can read; "
        "remove it, or choose another folder"
    )


def write(folder: Path, manifest: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
    """Replace the bundle in `folder`, if it has one, and leave every other file alone."""
    listed = {name: {"bytes": len(data), "sha256": _digest(data)} for name, data in sorted(files.items())}
    whole = {FORMAT_KEY: FORMAT, **manifest, "files": listed}
    text = json.dumps({**whole, "sha256": _checksum(whole)}, indent=1, allow_nan=False) + "\n"
    previous, existed = check_destination(folder), os.path.isdir(folder)
    try:
        _replace(folder, {**files, MANIFEST: text.encode()}, previous)
    except OSError as error:
        if not existed:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise ArgumentError(
            f"the bundle {folder} cannot be written ({error.strerror}); make room, or use another folder"
        ) from error


def _replace(folder: Path, files: Mapping[str, bytes], previous: Collection[str]) -> None:
    for name, contents in files.items():
        path = folder / name
        if os.path.lexists(path.parent) and not path.parent.is_dir():
            raise _in_the_way(path.parent)
        # A file with the same bytes may be left from a build that was killed.
        is_ours = path.is_file() and (name in previous or path.read_bytes() == contents)
        if os.path.lexists(path) and not is_ours:
            raise _in_the_way(path)
    folder.mkdir(parents=True, exist_ok=True)
    # Nothing is replaced until everything is on the disk, and the manifest goes last.
    staged = Path(tempfile.mkdtemp(prefix=".attnc-", dir=folder))
    try:
        for number, contents in enumerate(files.values()):
            (staged / str(number)).write_bytes(contents)
        for number, name in enumerate(files):
            (folder / name).parent.mkdir(exist_ok=True)
            (staged / str(number)).replace(folder / name)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    for name in previous:
        if name not in files:
            with contextlib.suppress(OSError):
                (folder / name).unlink()
                (folder / name).parent.rmdir()  # if that was a target's last file
