"""Solvers fit any model to  ½‖w‖² + l1·‖w‖₁ + C Σₙ lossₙ,  where w is its trainable parameters.

The dual solvers (`FrankWolfe`, `CuttingPlane`, `OneSlack`) need a model that is linear in w. They
minimise the hinge, and prove how close they are to the optimum.
"""

from structlearn.solvers.base import Solver
from structlearn.solvers.cutting_plane import CuttingPlane
from structlearn.solvers.frank_wolfe import FrankWolfe
from structlearn.solvers.gradient import Gradient
from structlearn.solvers.latent import Latent
from structlearn.solvers.one_slack import OneSlack
from structlearn.solvers.perceptron import Perceptron
from structlearn.solvers.result import Check, Result, WorkingSet

__all__ = [
    "Check",
    "CuttingPlane",
    "FrankWolfe",
    "Gradient",
    "Latent",
    "OneSlack",
    "Perceptron",
    "Result",
    "Solver",
    "WorkingSet",
]
