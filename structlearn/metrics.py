"""Scores for predicted label sequences. Every score is a fraction between 0 and 1."""

from structlearn.labels.metrics import Report, Scores, accuracy, entity_report, label_report

__all__ = ["Report", "Scores", "accuracy", "entity_report", "label_report"]
