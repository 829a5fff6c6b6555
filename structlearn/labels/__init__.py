"""Entities written as one label per token: list them, convert them and repair them."""

from structlearn.labels.schemes import Span, convert, detect_scheme, encode, repair, spans

__all__ = ["Span", "convert", "detect_scheme", "encode", "repair", "spans"]
