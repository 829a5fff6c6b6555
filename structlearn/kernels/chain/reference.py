"""The chain searches in plain torch: a loop over positions, in float64, on any device.

The algorithms are those of Rabiner (1989), "A tutorial on hidden Markov models". Arguments are the
fields of `ChainScores`, and:

- `labels`, (B, T) int64: the true paths.
- `costs`, (K, K) in the scores' dtype and indexed [true, predicted], or None for Hamming.
- `normalize`: whether a row's cost is divided by its length.

A row is *bad* if a score that it reads is NaN or `+inf`, or if a label of it is out of range.
"""

from math import inf, nan

import torch
from torch import Tensor

from structlearn.kernels.chain import paths
from structlearn.kernels.chain.paths import ChainScores
from structlearn.kernels.logspace import draw, logsumexp, nan_if_overflowed
from structlearn.padding import PAD


class Lattice:
    """A batch of chains rewritten so that the searches can ignore the mask, start and end.

    A position without a predecessor is entered by an edge that keeps the label, and a masked one
    scores nothing. So it repeats its neighbour, and every path stays one path.
    """

    def __init__(self, chain: ChainScores) -> None:
        emissions, self._transitions, start, end, self.mask = chain
        self.first, self.last, self.linked = paths.roles(self.mask)
        self.length, self.num_labels = emissions.shape[1:]
        self.nodes = (  # (B, T, K)
            emissions.double().where(self.mask[:, :, None], 0)
            + start.double().where(self.first[:, :, None], 0)
            + end.double().where(self.last[:, :, None], 0)
        )
        self._keep = torch.eye(self.num_labels, dtype=torch.float64, device=emissions.device).log()
        # The scores before position 0, (B, K). An empty row has one path, not one per label.
        self.origin = self._keep[0].masked_fill(self.mask.any(1, keepdim=True), 0)

    def edges(self, t: int) -> Tensor:
        """The scores of the edges into position t, (B, K, K)."""
        if t == 0:
            return self._keep.expand(self.mask.shape[0], -1, -1)
        table = self._transitions if self._transitions.dim() == 2 else self._transitions[:, t - 1]
        return table.double().where(self.linked[:, t, None, None], self._keep)

    def forward(self) -> list[Tensor]:
        """T + 1 tensors (B, K): the log-sum over the paths through the first t positions."""
        alphas = [self.origin]
        for t in range(self.length):
            alphas.append(logsumexp(alphas[-1][:, :, None] + self.edges(t), 1) + self.nodes[:, t])
        return alphas

    def finish(self, backwards: list[Tensor], scores: Tensor) -> Tensor:
        """Paths (..., B, T) from T + 1 labels (..., B), the last first; absent unless finite."""
        labels = torch.stack(backwards[::-1], -1)[..., 1:]
        return labels.where(self.mask & scores.isfinite()[..., None], PAD).contiguous()


def viterbi(
    emissions: Tensor,
    transitions: Tensor,
    start: Tensor,
    end: Tensor,
    mask: Tensor,
    labels: Tensor | None,
    costs: Tensor | None,
    normalize: bool,
) -> Tensor:
    """The path of highest score, plus its cost against `labels` if they are given: (B, T).

    It is -100 where masked, and throughout a row that is bad or has no path.
    """
    with torch.no_grad():
        lattice = Lattice(ChainScores(emissions, transitions, start, end, mask))
        nodes, num_labels = lattice.nodes, lattice.num_labels
        if labels is not None:
            guesses = torch.arange(num_labels, device=mask.device)[:, None, None]
            truth = labels.clamp(0, num_labels - 1)
            added = paths.position_costs(mask, truth, guesses, costs, normalize).permute(1, 2, 0)
            bad = paths.out_of_range(labels, mask, num_labels)
            nodes = (nodes + added).masked_fill(bad[:, :, None], -inf)

        best, pointers = lattice.origin, []
        for t in range(lattice.length):
            best, previous = (best[:, :, None] + lattice.edges(t)).max(1)
            best = best + nodes[:, t]
            pointers.append(previous)
        scores, label = best.max(1)
        backwards = [label]
        for previous in reversed(pointers):
            backwards.append(previous.gather(1, backwards[-1][:, None])[:, 0])
        return lattice.finish(backwards, scores)


def forward_backward(
    emissions: Tensor,
    transitions: Tensor,
    start: Tensor,
    end: Tensor,
    mask: Tensor,
    labels: Tensor | None,
    need_gradients: bool,
) -> tuple[Tensor, ...]:
    """The log partition and the marginals; given `labels`, the CRF loss and its gradients.

    A row with no path gives `-inf` and zero gradients. A bad row gives NaN, and so does a loss
    whose labels are forbidden; see `paths.results`. Autograd can differentiate every result.
    """
    chain = ChainScores(emissions, transitions, start, end, mask)
    lattice = Lattice(chain)
    alphas = lattice.forward()
    values = nan_if_overflowed(logsumexp(alphas[-1], 1))
    gradients = (
        _marginals(lattice, alphas, values, transitions.dim() == 2) if need_gradients else []
    )
    if labels is not None:
        values, gradients = paths.subtract_truth(chain, labels, values, gradients)
    return paths.results(chain, values, gradients)


def _marginals(
    lattice: Lattice, alphas: list[Tensor], log_partition: Tensor, shared: bool
) -> list[Tensor]:
    """The expected count of each emission, transition, start and end score."""
    beta = -log_partition.masked_fill(log_partition == -inf, 0)[:, None].expand_as(lattice.origin)
    nothing = torch.zeros_like(lattice.edges(0))
    nodes, edges = [(alphas[-1] + beta).exp()], [nothing]
    for t in reversed(range(lattice.length)):
        ahead = lattice.edges(t) + (lattice.nodes[:, t] + beta)[:, None, :]
        pairs = (alphas[t][:, :, None] + ahead).exp() * lattice.linked[:, t, None, None]
        edges = [edges[0] + pairs] if shared else [pairs, *edges]
        beta = logsumexp(ahead, 2)
        nodes.append((alphas[t] + beta).exp())
    labels = torch.stack(nodes[::-1], 1)[:, 1:] * lattice.mask[:, :, None]
    return [
        labels,
        edges[0] if shared else torch.stack(edges, 1)[:, 1:-1],
        (labels * lattice.first[:, :, None]).sum(1),
        (labels * lattice.last[:, :, None]).sum(1),
    ]


def margin(
    emissions: Tensor,
    transitions: Tensor,
    start: Tensor,
    end: Tensor,
    mask: Tensor,
    labels: Tensor,
    costs: Tensor | None,
    normalize: bool,
    with_cost: bool,
    need_gradients: bool,
) -> tuple[Tensor, ...]:
    """The hinge, or without the cost the perceptron loss, and a subgradient.

    A bad row, or one whose labels are forbidden, gives NaN.
    """
    chain = ChainScores(emissions, transitions, start, end, mask)
    rival = viterbi(*chain, labels if with_cost else None, costs, normalize)
    return paths.margin_of(chain, labels, rival, costs, normalize, with_cost, need_gradients)


@torch.no_grad()
def topk(chain: ChainScores, k: int) -> tuple[Tensor, Tensor]:
    """The k best paths (k, B, T) and their scores (k, B). Surplus slots are -100 throughout."""
    lattice = Lattice(chain)
    # best[b, label, rank] scores the rank-th best path that ends in the label.
    best = torch.nn.functional.pad(lattice.origin[:, :, None], (0, k - 1), value=-inf)
    pointers = []
    for t in range(lattice.length):
        extended = best[:, None, :, :] + lattice.edges(t).mT[:, :, :, None]
        best, previous = extended.flatten(2).topk(k)
        best = best + lattice.nodes[:, t, :, None]
        pointers.append(previous.flatten(1))
    scores, state = best.flatten(1).topk(k)
    states = [state]
    for previous in reversed(pointers):
        states.append(previous.gather(1, states[-1]))
    scores = scores.where(scores[:, :1] < inf, nan).T
    return lattice.finish([state.T // k for state in states], scores), scores


@torch.no_grad()
def sample(chain: ChainScores, n: int, generator: torch.Generator | None) -> Tensor:
    """Draw n paths, (n, B, T), each label given the one after it."""
    lattice = Lattice(chain)
    alphas = lattice.forward()
    rows = torch.arange(chain.mask.shape[0], device=chain.mask.device)
    backwards = [draw(alphas[-1].expand(n, -1, -1), generator)]
    for t in reversed(range(lattice.length)):
        backwards.append(draw(alphas[t] + lattice.edges(t).mT[rows, backwards[-1]], generator))
    return lattice.finish(backwards, logsumexp(alphas[-1], 1))
