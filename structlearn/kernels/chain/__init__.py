"""Viterbi and forward-backward. `reference` states what every back end must return."""
