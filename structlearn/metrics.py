"""Scores for predicted label sequences and boxes. Every score is a fraction between 0 and 1."""

from structlearn.labels.detections import DetectionReport, detection_report
from structlearn.labels.metrics import Report, Scores, accuracy, entity_report, label_report

__all__ = [
    "DetectionReport",
    "Report",
    "Scores",
    "accuracy",
    "detection_report",
    "entity_report",
    "label_report",
]
