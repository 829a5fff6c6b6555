"""Searches over the labels of graphs: elimination, the minimum cut, and message passing."""
