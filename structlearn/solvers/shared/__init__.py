"""What the solvers share: the problem, its objective, the working sets and the records of a fit."""
