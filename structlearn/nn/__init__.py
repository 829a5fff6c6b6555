"""Layers that turn a network's outputs into structures, and helpers for tagging with them."""

from structlearn.nn.box_layer import BoxLayer
from structlearn.nn.chain_layer import ChainLayer
from structlearn.nn.confidences import ScoredSpan, span_confidences, token_confidences
from structlearn.nn.grid_layer import GridLayer
from structlearn.nn.pieces import first_piece_mask
from structlearn.nn.segment_layer import SegmentLayer

__all__ = [
    "BoxLayer",
    "ChainLayer",
    "GridLayer",
    "ScoredSpan",
    "SegmentLayer",
    "first_piece_mask",
    "span_confidences",
    "token_confidences",
]
