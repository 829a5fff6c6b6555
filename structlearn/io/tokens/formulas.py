"""Finds the cells that a spreadsheet would run as formulas."""

import re
import warnings

from structlearn.errors import DataWarning
from structlearn.io.text import PathLike
from structlearn.io.tokens.cells import CSV_SEPARATORS

_FORMULA = re.compile(r"\s*(?![-+][0-9.,]+$)[-+=@].", re.DOTALL)


class FormulaGuard:
    """Counts such cells in the lines of a table, and with `escape` puts a `'` before them.

    It looks at CSV, and at a table with tabs if asked to or if `path` is named as a spreadsheet's.
    """

    def __init__(self, separator: str, path: PathLike | None, escape: bool) -> None:
        is_requested = escape or str(path).lower().removesuffix(".gz").endswith((".csv", ".tsv"))
        self._is_on = separator in CSV_SEPARATORS or (separator == "\t" and is_requested)
        self._escape, self._count, self._first = escape, 0, ""
        apart = re.escape(separator)
        self._cell = re.compile(rf'"((?:[^"\n]|"")*+)"(?=[{apart}\n])|[^{apart}\n]+')

    def __call__(self, text: str) -> str:
        """The lines to write."""
        return self._cell.sub(self._guarded, text) if self._is_on else text

    def _guarded(self, match: re.Match[str]) -> str:
        content = match[0] if match[1] is None else match[1]
        if not _FORMULA.match(content):
            return match[0]
        self._count, self._first = self._count + 1, self._first or content
        if not self._escape:
            return match[0]
        return f"'{content}" if match[1] is None else f'"\'{content}"'

    def warn(self) -> None:
        """Say how many were written as they are."""
        if self._count and not self._escape:
            message = (
                f"a spreadsheet would run {self._count:,} of the cells as formulas, the first "
                f"being {self._first!r:.40}. --escape-formulas writes them as text"
            )
            warnings.warn(message, DataWarning, stacklevel=2)
