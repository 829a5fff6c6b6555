"""Linear models: modules from a list of inputs to a structure, which every solver can fit."""

from structlearn.models.classifiers import LinearCandidates, MultiClass
from structlearn.models.functions import FromFunctions
from structlearn.models.hmm import fit_hmm
from structlearn.models.linear_arcs import LinearArcs
from structlearn.models.linear_boxes import LinearBoxes, LinearListedBoxes
from structlearn.models.linear_chain import LinearChain
from structlearn.models.linear_graph import LinearGraph
from structlearn.models.multi_label import MultiLabel

__all__ = [
    "FromFunctions",
    "LinearArcs",
    "LinearBoxes",
    "LinearCandidates",
    "LinearChain",
    "LinearGraph",
    "LinearListedBoxes",
    "MultiClass",
    "MultiLabel",
    "fit_hmm",
]
