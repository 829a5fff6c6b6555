"""The errors and warnings that structlearn raises."""

import os
from typing import Any

__all__ = [
    "BackendError",
    "ConvergenceWarning",
    "DataWarning",
    "FileFormatError",
    "InputError",
    "InputTypeError",
    "MissingExtraError",
    "NotFittedError",
    "NotSupportedError",
    "StructlearnError",
    "StructlearnWarning",
    "TrainingInterrupted",
]


class StructlearnError(Exception):
    """The base of every error that structlearn raises on purpose."""


class InputError(StructlearnError, ValueError):
    """An argument has the wrong shape or value."""


class InputTypeError(StructlearnError, TypeError):
    """An argument has the wrong type or dtype."""


class NotSupportedError(StructlearnError, NotImplementedError):
    """A structure does not offer this search."""


class NotFittedError(InputError, AttributeError):
    """A tagger or localiser is used before `fit` or `load`."""


class BackendError(InputError):
    """The back end or device that was asked for cannot run."""


class FileFormatError(InputError):
    """A file cannot be read. The message starts with its name and, where known, the line."""

    def __init__(self, path: str | os.PathLike[str], problem: str, line: int | None = None) -> None:
        super().__init__(path, problem, line)
        self.path, self.problem, self.line = os.fspath(path), problem, line

    def __str__(self) -> str:
        place = self.path if self.line is None else f"{self.path}:{self.line}"
        return f"{place}: {self.problem}"


class MissingExtraError(StructlearnError, ImportError):
    """A package that only an extra installs is missing. The message gives the command."""


class StructlearnWarning(UserWarning):
    """The base of every warning that structlearn gives."""


class DataWarning(StructlearnWarning):
    """Some data was repaired or left out. The message counts it."""


class ConvergenceWarning(StructlearnWarning):
    """A solver reached a limit before it reached its tolerance."""


class TrainingInterrupted(KeyboardInterrupt):
    """Ctrl-C ended a fit. The model holds the best weights so far, which `result` describes."""

    def __init__(self, result: Any) -> None:
        super().__init__(result)
        self.result = result
