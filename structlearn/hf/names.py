"""The names of a model's labels, and the scheme that they imply."""

import warnings
from collections.abc import Sequence
from typing import Any

from structlearn.errors import DataWarning, InputError
from structlearn.labels import schemes
from structlearn.labels.constraints import check_ordered
from structlearn.labels.spelling import nearest_spelling


def checked_names(labels: Sequence[str]) -> list[str]:
    """`labels` as a list of distinct strings."""
    check_ordered(labels)
    if not all(isinstance(label, str) for label in labels) or not 0 < len({*labels}) == len(labels):
        raise InputError(f"labels must be different names, got {labels!r:.200}")
    return list(map(str, labels))


def scheme_of(labels: list[str], scheme: str | None) -> str | None:
    """The named scheme, or for "auto" the simplest that has these labels' roles."""
    if scheme != "auto":
        return scheme and schemes.scheme_name(scheme)
    spelling = nearest_spelling(labels)
    if not schemes.has_long_entity({spelling.split(label) for label in labels}):
        return None
    for name in sorted(schemes.SCHEMES, key=lambda name: len(schemes.SCHEMES[name].roles)):
        if not spelling.strays(labels, schemes.SCHEMES[name].roles):
            return name
    stray = (spelling.strays(labels) or spelling.strays(labels, "BI"))[0]
    problem = f"the labels seem to mark entities, but {stray!r} fits no scheme with the others"
    warnings.warn(f"{problem}, so any order is allowed; pass scheme=None", DataWarning, 4)
    return None


def name_of(label: Any, names: list[str], where: str) -> str:
    """A label's name, from its name or its number."""
    if isinstance(label, str) and label in names:
        return label
    if hasattr(label, "__index__") and 0 <= label < len(names):
        return names[int(label)]
    known = ", ".join(f"{number} ({name})" for number, name in enumerate(names))
    raise InputError(f"{where} holds {label!r:.40}, but the labels are {known:.400}") from None
