"""The ways to write entities as one label per token: BIO, IOB1, BIOES and BILOU."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from structlearn.errors import InputError

# What each scheme calls the first, inner, last and only token of an entity.
_PREFIXES = {"BIO": "BI", "IOB1": "BI", "BIOES": "BIES", "BILOU": "BILU"}
_ANY_PREFIX = "BIESLU"
_ALIASES = {"IOB2": "BIO", "IOBES": "BIOES", "BILUO": "BILOU"}
_OPENING, _CLOSING = frozenset("BSU"), frozenset("ELSU")
OUTSIDE = "O"


class Span(NamedTuple):
    """An entity: the tokens from `start` up to but not including `end`."""

    type: str
    start: int
    end: int


def scheme_name(scheme: str) -> str:
    """The usual spelling of a scheme's name."""
    name = _ALIASES.get(str(scheme).upper(), str(scheme).upper())
    if name not in _PREFIXES:
        raise InputError(f"scheme must be one of {', '.join(_PREFIXES)}, got {scheme!r}")
    return name


def split_label(label: str) -> tuple[str, str]:
    """The prefix and the type: "B-PER" gives ("B", "PER"), and "O" gives ("O", "")."""
    prefix, _, entity_type = label.partition("-")
    return prefix, entity_type


def _fits(label: object, prefixes: str) -> bool:
    return isinstance(label, str) and (label == OUTSIDE or split_label(label)[0] in set(prefixes))


def is_entity_label(label: object) -> bool:
    """Whether `label` can occur in some scheme."""
    return _fits(label, _ANY_PREFIX)


def check_labels(labels: Iterable[str], scheme: str | None = None) -> None:
    """Raise unless every label can occur in `scheme`, or with None in some scheme."""
    prefixes = _PREFIXES[scheme] if scheme else _ANY_PREFIX
    for label in labels:
        if not _fits(label, prefixes):
            forms = ", ".join(f"{prefix}-X" for prefix in prefixes)
            raise InputError(f"{label!r} is no {scheme or 'entity'} label: use O, {forms}")


def detect_scheme(sequences: Sequence[Sequence[str]]) -> str | None:
    """The scheme that the sequences are written in, or None if they do not mark entities."""
    labels = set().union(*sequences) - {OUTSIDE}
    fitting = [name for name, known in _PREFIXES.items() if all(_fits(s, known) for s in labels)]
    # Lone letters may be parts of speech, unless they are the B and I of a segmentation.
    if not (fitting and labels and (all("-" in s for s in labels) or {"B", "I"} <= labels)):
        return None
    if fitting[0] != "BIO":
        return fitting[0]
    openers = Counter(
        sequence[span.start][0]
        for sequence in sequences
        for span, touches in _with_touching(spans(sequence))
        if not touches
    )
    return "IOB1" if openers["I"] > openers["B"] else "BIO"


def spans(labels: Sequence[str]) -> list[Span]:
    """The entities in a sequence of any scheme, read as conlleval does: a stray I- opens one."""
    found: list[Span] = []
    is_open = False
    for position, label in enumerate(labels):
        prefix, entity_type = split_label(label)
        if label == OUTSIDE:
            is_open = False
            continue
        if is_open and prefix not in _OPENING and entity_type == found[-1].type:
            found[-1] = Span(entity_type, found[-1].start, position + 1)
        else:
            found.append(Span(entity_type, position, position + 1))
        is_open = prefix not in _CLOSING
    return found


def _with_touching(entities: Sequence[Span]) -> Iterable[tuple[Span, bool]]:
    """Each entity, and whether it directly follows one of the same type."""
    for before, span in zip([None, *entities], entities, strict=False):
        yield span, before is not None and (before.type, before.end) == (span.type, span.start)


def encode(entities: Sequence[Span], length: int, scheme: str) -> list[str]:
    """The labels of `length` tokens that hold `entities`, which are in order."""
    labels = [OUTSIDE] * length
    for span, touches in _with_touching(entities):
        prefixes = ["I"] * (span.end - span.start)
        if scheme != "IOB1" or touches:
            prefixes[0] = "B"
        if ends := _PREFIXES[scheme][2:]:
            prefixes[-1] = ends[0] if len(prefixes) > 1 else ends[1]
        labels[span.start : span.end] = [f"{p}-{span.type}" if span.type else p for p in prefixes]
    return labels


def may_follow(previous: str, label: str, scheme: str) -> bool:
    """Whether `label` may come right after `previous`. Both ends of a sequence act as "O"."""
    (before, before_type), (prefix, entity_type) = split_label(previous), split_label(label)
    continues = before in ("B", "I") and before_type == entity_type
    if scheme == "BIO":
        return prefix != "I" or continues
    if scheme == "IOB1":
        return prefix != "B" or continues
    return continues if prefix in ("I", "E", "L") else before not in ("B", "I")
