"""The compiled steps that solvers take on a linear model."""
