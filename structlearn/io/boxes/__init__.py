"""Box annotations: Pascal VOC, COCO, YOLO, CSV and CVAT, told apart by their content."""

from structlearn.io.boxes.dataset import read_boxes

__all__ = ["read_boxes"]
