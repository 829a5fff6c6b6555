"""Structures: batches of scores over an output space. Import them from `structlearn`."""
