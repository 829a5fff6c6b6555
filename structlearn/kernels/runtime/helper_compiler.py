"""Compiles a helper only as far as its callers need, which shortens a first run by a fifth.

Numba would optimise each helper and make machine code of it. But a kernel links in its own copy
of every helper that it calls, and does both again, and only that copy ever runs.
"""

from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _LinkOnlyLibrary(JITCodeLibrary):  # type: ignore[misc]
    """LLVM code that is never loaded, and so has no address and no environment to set."""

    codegen = SimpleNamespace(set_env=lambda *_: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


class HelperCompiler(Compiler):  # type: ignore[misc]
    """A `pipeline_class` for functions that Python never calls."""

    def compile_extra(self, function: Any) -> Any:
        codegen = self.state.targetctx.codegen()
        self.state.library = _LinkOnlyLibrary(codegen, function.__qualname__)
        return super().compile_extra(function)
