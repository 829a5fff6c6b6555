"""Searches over dependency trees. `reference` states what every back end must return."""
