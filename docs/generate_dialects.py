"""Write dialects.md, beside this file, from the ops' declarations and the passes' docstrings.

python docs/generate_dialects.py
"""

from __future__ import annotations

import ast
import inspect
import io
import re
import sys
import tokenize
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from pathlib import Path
from types import ModuleType

from attnc.commands.explain.stages import contract
from attnc.compiler import pipeline
from attnc.dialects import declare

PAGE = Path(__file__).with_name("dialects.md")
OPENING = """\
# Dialects and passes

This page is generated from the ops' declarations and the passes' docstrings, by
`python docs/generate_dialects.py`. **All of it may change in any release.**
[The architecture](architecture.md) says how they fit together, and
[`attnc explain --html`](explain.md) shows a kernel's IR after each pass.

An op is listed as `(operands) -> results {attributes}`. A *tile* is a `tensor`, and a *slot* is a `memref`.
`?` marks an optional value, and `...` any number of them. A *pure* op may be dropped if it is unused, or
computed twice."""
KINDS = {declare.TILE: ": tile", declare.SLOT: ": slot", declare.INTEGER: ": integer", declare.ANY: ""}
COUNTS = {"single": "", "optional": "?", "variadic": "..."}


def prose(text: str) -> str:
    """One line of Markdown that reads as the text does. What is in backticks stays as it is."""
    pieces = re.split(r"(`[^`]*`)", " ".join(text.split()))
    return "".join(piece if piece[:1] == "`" else re.sub(r"([*<\[|])", r"\\\1", piece) for piece in pieces)


def paragraphs(docstring: str) -> Iterator[str]:
    """A contract's clauses, such as "Ensures:", become a list."""
    for paragraph in filter(None, docstring.split("\n\n")):
        start, *clauses = re.split(r"^(Requires|Ensures|Rejects):", paragraph, flags=re.MULTILINE)
        items = (f"- **{word}** {prose(text)}" for word, text in zip(clauses[::2], clauses[1::2]))
        yield from filter(None, (prose(start), "\n".join(items)))


@cache
def field_comments(module: ModuleType) -> dict[tuple[str, str], str]:
    """The comment that ends each field's declaration, by the names of the class and the field."""
    source = inspect.getsource(module)
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    comments = {token.start[0]: token.string[1:] for token in tokens if token.type == tokenize.COMMENT}
    return {
        (owner.name, ast.unparse(statement.targets[0])): comments[statement.end_lineno]
        for owner in ast.parse(source).body
        if isinstance(owner, ast.ClassDef)
        for statement in owner.body
        if isinstance(statement, ast.Assign) and statement.end_lineno in comments
    }


def signature(op: type[declare.Op]) -> str:
    operands, results = (
        ", ".join(f"{field.name}{COUNTS[field.count]}{KINDS[field.kind]}" for field in op.declared(kind))
        for kind in (declare.operand, declare.result)
    )
    attributes = ", ".join(
        field.name + ("" if field.default is declare.REQUIRED else f" = {field.default!r}")
        for field in op.declared(declare.attribute)
    )
    words = [f"({operands})", results and f"-> {results}", attributes and f"{{{attributes}}}"]
    regions = [f"Its region is `{field.name}`." for field in op.declared(declare.region)]
    return " ".join([f"`{' '.join(filter(None, words))}`", *["Pure."] * op.pure, *regions])


def describe_op(op: type[declare.Op]) -> Iterator[str]:
    family = op.__mro__[: op.__mro__.index(declare.Op)]
    yield f"### `{op.op_name}`"
    yield signature(op)
    yield from paragraphs(inspect.cleandoc(next(filter(None, (owner.__doc__ for owner in family)), "")))
    comments = {
        field.name: comment
        for field in op.fields
        for owner in family
        if (comment := field_comments(sys.modules[owner.__module__]).get((owner.__name__, field.name)))
    }
    if comments:
        yield "\n".join(f"- `{name}`: {prose(comment)}" for name, comment in comments.items())


def blocks() -> Iterator[str]:
    yield OPENING
    # The pipeline's levels are in order, and most are named after a dialect.
    order = {level: place for place, level in enumerate(pipeline.LEVELS)}
    ops = sorted(declare.DECLARED_OPS.items(), key=lambda item: order.get(item[0].split(".")[0], len(order)))
    for dialect, members in groupby(ops, key=lambda item: item[0].split(".")[0]):
        declared = [op for _, op in members]
        yield f"## The `{dialect}` dialect"
        about = re.sub(
            r"^The \w+ dialect: (.)", lambda m: m[1].upper(), inspect.getmodule(declared[0]).__doc__
        )
        yield from paragraphs(about.strip())
        for op in declared:
            yield from describe_op(op)
    yield "## Passes"
    yield "They run in this order. `attnc-opt FILE --NAME` runs one alone."
    for name in pipeline.PASS_NAMES:
        yield f"### `{name}`"
        yield from paragraphs(contract(name))


def page() -> str:
    return "\n\n".join(blocks()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
