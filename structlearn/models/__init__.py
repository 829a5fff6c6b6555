"""Linear models: modules from a list of inputs to a structure, which every solver can fit."""

from structlearn.models.classifiers import LinearCandidates, MultiClass, MultiLabel
from structlearn.models.functions import FromFunctions
from structlearn.models.hmm import fit_hmm
from structlearn.models.linear_arcs import LinearArcs
from structlearn.models.linear_boxes import LinearBoxes, LinearListedBoxes
from structlearn.models.linear_chain import LinearChain

__all__ = [
    "FromFunctions",
    "LinearArcs",
    "LinearBoxes",
    "LinearCandidates",
    "LinearChain",
    "LinearListedBoxes",
    "MultiClass",
    "MultiLabel",
    "fit_hmm",
]
