"""Box annotations: a small reader for each format, chosen by a mark that the format has."""

from structlearn.io.boxes.dataset import Objects, TrueBoxes, read_boxes, read_objects

__all__ = ["Objects", "TrueBoxes", "read_boxes", "read_objects"]
