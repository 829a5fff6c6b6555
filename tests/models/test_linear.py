"""The linear chain, the classifiers, the HMM, and running models."""

import itertools
from collections import Counter
from math import log, nan

import pytest
import scipy.sparse
import torch
from pytest import approx
from torch import nn
from torch.autograd import gradgradcheck

import structlearn as sl
from structlearn.kernels.sparse_product import SparseRows, sparse_product
from tests.solvers.problems import BIO, PROBLEMS, Subsets, flat

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def randomised(model):
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


def test_a_linear_chains_parameters():
    shapes = {name: tuple(p.shape) for name, p in sl.models.LinearChain(5, 3).named_parameters()}
    assert shapes == {"weight": (5, 3), "transitions": (3, 3), "start": (3,), "end": (3,)}
    assert flat(sl.models.LinearChain(128, 26, boundary=False)).tolist() == [0] * 4004


FORMS = {
    "dense": lambda x: x,
    "float64 array": lambda x: x.double().numpy(),
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "scipy": lambda x: scipy.sparse.csr_matrix(x.numpy()),
    "mixed": lambda x: x.to_sparse() if len(x) % 2 else x,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sparse_grad", [False, True])
def test_every_form_of_input_gives_the_padded_result(form, sparse_grad):
    model = randomised(sl.models.LinearChain(6, 19, sparse_grad=sparse_grad))
    xs = [torch.randn(length, 6) * (torch.rand(length, 6) < 0.5) for length in (3, 0, 5, 2)]
    y = sl.pad([torch.randint(19, (len(x),)) for x in xs])
    padded = nn.utils.rnn.pad_sequence(xs, batch_first=True, padding_value=nan)
    results = []
    for chain in (model(padded, mask=y >= 0), model([FORMS[form](x) for x in xs])):
        loss = sl.crf_loss(chain, y)
        results.append(
            [loss, *(g.to_dense() for g in torch.autograd.grad(loss, model.parameters()))]
        )
    torch.testing.assert_close(*results)


def test_millions_of_sparse_features():
    model = sl.models.LinearChain(3_000_000, 2)
    columns = [[5, 2_999_999], [2_999_999, 1_000_000]]
    xs = [torch.sparse_coo_tensor([[0, 1], row], [1.0, 1.0], (2, 3_000_000)) for row in columns]
    assert sl.solvers.FrankWolfe(C=10).fit(model, xs, [[0, 1], [1, 0]]).converged
    assert [y.tolist() for y in sl.predict(model, xs)] == [[0, 1], [1, 0]]


def test_a_sparse_index_out_of_range_is_refused():
    x = torch.sparse_coo_tensor([[0], [9]], [1.0], (1, 4), check_invariants=False)
    with pytest.raises(ValueError, match="outside its 4 features"):
        sl.models.LinearChain(4, 2)([x])


def test_the_sparse_products_second_derivative():
    rows = SparseRows.of(torch.randn(4, 5, dtype=torch.float64).relu())
    weight = torch.randn(5, 9, dtype=torch.float64, requires_grad=True)
    assert gradgradcheck(lambda w: sparse_product(rows, w, False).square(), [weight])


@pytest.mark.parametrize("name", [name for name in PROBLEMS if name != "own structure"])
def test_the_score_is_w_times_the_joint_feature(name):
    problem = PROBLEMS[name]()
    model = randomised(problem.new_model())
    for x, y in zip(problem.xs, problem.ys, strict=True):
        with torch.inference_mode():
            phi = sl.joint_feature(model, x, y)
        assert (flat(model) @ phi.double()).item() == approx(
            model([x]).score(sl.pad([y])).item(), abs=1e-5
        )


def test_a_chains_joint_feature_counts_its_parts():
    phi = sl.joint_feature(sl.models.LinearChain(1, 2), torch.tensor([[1.0], [2], [4]]), [0, 1, 1])
    assert phi.tolist() == [1, 6, 0, 1, 0, 1, 1, 0, 0, 1]


def test_candidates_may_differ_in_number():
    model = randomised(sl.models.LinearCandidates(3))
    xs = [torch.randn(count, 3) for count in (1, 7, 3)]
    assert sl.predict(model, xs, batch_size=2) == [(x @ model.weight).argmax() for x in xs]


def test_independent_labels_are_thresholds_and_take_a_scipy_matrix():
    model, x = randomised(sl.models.MultiLabel(4, 5)), torch.randn(9, 4)
    for xs in (x, list(x.to_sparse()), scipy.sparse.csr_matrix(x.numpy())):
        assert torch.equal(torch.stack(sl.predict(model, xs)), (x @ model.weight > 0).long())


def test_predict_refuses_an_input_with_no_output():
    with pytest.raises(ValueError, match=r"xs\[1\] has no output"):
        sl.predict(sl.models.LinearChain(1, 2), [torch.ones(3, 1), torch.tensor([[nan]])])


def test_pad_and_its_errors():
    assert sl.pad([[1, 2], torch.tensor([3]), []]).tolist() == [[1, 2], [3, -100], [-100, -100]]
    assert sl.pad([1, torch.tensor(2)]).tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"ys\[1\] has shape \(\)"):
        sl.pad([[1], 2])


SYMBOLS, LABELS = [[0, 1, 2], [2, 2], [1]], [[0, 1, 1], [1, 0], [0]]


def one_hot(symbols):
    return nn.functional.one_hot(torch.tensor(symbols), 4).float()


def test_the_hmm_scores_the_log_of_the_joint_probability():
    model = sl.models.LinearChain(4, 2)
    sl.models.fit_hmm(model, [one_hot(x).to_sparse() for x in SYMBOLS], LABELS, smoothing=0.5)
    emitted = Counter(
        pair for x, y in zip(SYMBOLS, LABELS, strict=True) for pair in zip(y, x, strict=True)
    )
    moves = Counter(pair for y in LABELS for pair in itertools.pairwise(["start", *y, "end"]))

    def log_p(counts, given, outcome, choices):
        total = sum(count for (before, _), count in counts.items() if before == given)
        return log((counts[given, outcome] + 0.5) / (total + 0.5 * choices))

    x, y = [3, 0, 2], [1, 0, 0]  # symbol 3 was never seen
    expected = sum(log_p(emitted, *pair, 4) for pair in zip(y, x, strict=True))
    expected += log_p(moves, "start", y[0], 2)
    expected += sum(log_p(moves, *pair, 3) for pair in itertools.pairwise([*y, "end"]))
    assert (flat(model).float() @ sl.joint_feature(model, one_hot(x), y)).item() == approx(expected)


def test_a_constrained_hmm_sums_to_one_and_gradient_goes_on_from_it():
    model, xs = sl.models.LinearChain(4, 3, constraints=BIO), [one_hot(x) for x in SYMBOLS]
    sl.models.fit_hmm(model, xs, LABELS)
    any_symbol = model.weight.logsumexp(0).expand(60, 60, 3)
    s = sl.Chain(
        any_symbol,
        **dict(
            zip(
                ["transitions", "start", "end"],
                BIO.apply(model.transitions, model.start, model.end),
                strict=True,
            )
        ),
        mask=torch.ones(60, 60).tril().bool(),
    )
    assert s.log_partition().exp().sum().item() == approx(1, abs=1e-4)

    start = flat(model).square().sum() / 2 + sl.crf_loss(model(xs), sl.pad(LABELS), "sum")
    result = sl.solvers.Gradient(loss="crf", max_passes=5).fit(model, xs, LABELS)
    assert result.primal < result.history[0].primal == approx(start.item())
    with pytest.raises(ValueError, match="smoothing"):
        sl.models.fit_hmm(model, xs, LABELS, smoothing=0)


def test_the_conformance_check_passes_a_users_structure_and_catches_a_wrong_search():
    class Careless(Subsets):
        def loss_augmented_argmax(self, y_true):
            return self.argmax()

    def outputs(row):
        return set(itertools.permutations([1, 1, 0, 0]))

    scores = (0.2 * torch.randn(8, 4)).requires_grad_()
    sl.testing.check_structure(Subsets(scores), outputs, parameters=[scores])
    with pytest.raises(AssertionError, match="loss_augmented_argmax disagrees"):
        sl.testing.check_structure(Careless(scores), outputs)
