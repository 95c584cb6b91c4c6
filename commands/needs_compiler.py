"""For the commands that no kernel cache can serve, on a machine that has only attnc's runtime."""

from __future__ import annotations

from attnc.compiler import cache
from attnc.errors import CompileError


def require_compiler(work: str) -> None:
    try:
        cache.import_pipeline()
    except CompileError as error:
        raise CompileError(
            f"{work} needs the compiler, which cannot be imported ({error.__cause__}); "
            "install attnc with its dependencies"
        ) from error
