"""The greedy search for a set of boxes."""
