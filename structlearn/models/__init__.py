"""Linear models: modules from a list of inputs to a structure, which every solver can fit."""

from structlearn.models.classifiers import LinearCandidates, MultiClass, MultiLabel
from structlearn.models.functions import FromFunctions
from structlearn.models.hmm import fit_hmm
from structlearn.models.linear_chain import LinearChain

__all__ = [
    "FromFunctions",
    "LinearCandidates",
    "LinearChain",
    "MultiClass",
    "MultiLabel",
    "fit_hmm",
]
