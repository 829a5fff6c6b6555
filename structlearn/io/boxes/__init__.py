"""Box annotations: a small reader for each format, chosen by a mark that the format has."""

from structlearn.io.boxes.dataset import TrueBoxes, read_boxes

__all__ = ["TrueBoxes", "read_boxes"]
