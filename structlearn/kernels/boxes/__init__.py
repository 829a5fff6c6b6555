"""Searches over every box of a map. `reference` states what every back end must return."""
