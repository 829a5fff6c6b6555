"""Entity schemes and scores, against seqeval and enumeration."""

import itertools

import pytest
import seqeval.metrics
import seqeval.scheme
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from sklearn.metrics import precision_recall_fscore_support

import structlearn as sl
from structlearn.labels import schemes

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")

PREFIXES = {"BIO": "BI", "IOB1": "BI", "BIOES": "BIES", "BILOU": "BILU"}


def labels_of(scheme):
    return ["O"] + [f"{prefix}-{kind}" for prefix in PREFIXES[scheme] for kind in ("X", "Y-Z")]


def sides(scheme):
    label = st.sampled_from(labels_of(scheme))
    pairs = st.lists(st.lists(st.tuples(label, label), min_size=1, max_size=8), min_size=1)
    return pairs.map(lambda rows: [[[pair[i] for pair in row] for row in rows] for i in (0, 1)])


def seqeval_scores(truth, guess, **options):
    peers = seqeval.metrics.precision_score, seqeval.metrics.recall_score, seqeval.metrics.f1_score
    return [score(truth, guess, zero_division=0, **options) for score in peers]


@given(sides("BIO") | sides("BIOES"))
def test_entity_scores_are_conllevals(pair):
    assert sl.metrics.entity_report(*pair).overall[:3] == approx(seqeval_scores(*pair))


@pytest.mark.parametrize("scheme", ["IOB2", "IOBES", "BILOU"])
@given(data=st.data())
def test_strict_entity_scores_are_seqevals(scheme, data):
    pair = data.draw(sides(schemes.scheme_name(scheme)))
    expected = seqeval_scores(*pair, mode="strict", scheme=getattr(seqeval.scheme, scheme))
    assert sl.metrics.entity_report(*pair, strict=scheme).overall[:3] == approx(expected)


@given(sides("BIO"))
def test_label_scores_are_scikit_learns(pair):
    expected = precision_recall_fscore_support(
        *(list(itertools.chain(*side)) for side in pair), average=None
    )
    found = sl.metrics.label_report(*pair).by_label.values()
    assert list(found) == [approx(row) for row in zip(*expected, strict=True)]


@pytest.mark.parametrize("scheme", PREFIXES)
def test_constraints_allow_exactly_the_well_formed_sequences(scheme):
    labels = labels_of(scheme)
    paths = list(itertools.product(range(len(labels)), repeat=3))
    moves, start, end = sl.Constraints.from_labels(labels, scheme).apply(
        torch.zeros(len(labels), len(labels)), None, None
    )
    chain = sl.Chain(torch.zeros(1, 3, len(labels)), moves, start=start, end=end)
    for path, score in zip(paths, chain.score(torch.tensor(paths)[:, None]), strict=True):
        sequence = [labels[number] for number in path]
        assert (score == 0) == (schemes.encode(schemes.spans(sequence), 3, scheme) == sequence)


@pytest.mark.parametrize(
    ("sequence", "scheme"),
    [
        ("B-X I-X O B-Y O I-X", "BIO"),
        ("I-X O I-X B-X", "IOB1"),
        ("S-X O B-X E-X", "BIOES"),
        ("U-X B-X L-X", "BILOU"),
        ("B I B", "BIO"),
        ("S E B", None),
        ("O O", None),
        ("NOUN B-X", None),
        ("-LRB- I-X", None),
    ],
)
def test_a_scheme_is_recognised(sequence, scheme):
    assert schemes.detect_scheme([sequence.split()]) == scheme


def test_sequences_of_other_lengths_are_refused():
    with pytest.raises(ValueError, match=r"y_true\[0\] has 1 labels, but y\[0\] has 2"):
        sl.metrics.accuracy([["a"]], [["a", "b"]])
