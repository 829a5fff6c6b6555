"""One engine for all recurrences: the maximum, the sum, the marginals, the k best and samples."""
