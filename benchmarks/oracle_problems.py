"""What `benchmarks.card` times: each oracle as structlearn and as its peers compute it.

A problem's `prepare` gives a call to time, and a function from that call's result to an answer: a
list of tensors that must be the same for every contender. For a search that is the score reached.
"""

from importlib.util import find_spec

import torch

import structlearn as sl
from benchmarks import boxes
from benchmarks.graph_problems import noisy_regions

FEATURES = 256  # of the linear layer in a training step


def backends_of(device):
    fused = ["numba"] if device == "cpu" else ["triton"] * (find_spec("triton") is not None)
    return [*fused, "torch"]


class ChainProblem:
    axes = ("B", "T", "K")
    oracles = ("Viterbi", "loss-augmented Viterbi", "forward-backward", "training step")

    def __init__(self, size, device):
        torch.manual_seed(0)
        rows, length, labels = self.size = size
        shapes = [(rows, length, labels), (labels, labels), (FEATURES, labels)]
        self.leaves = [torch.randn(shape).to(device).requires_grad_() for shape in shapes]
        self.emissions, self.transitions, self.weight = self.leaves
        self.features = (torch.randn(rows, length, FEATURES) / FEATURES**0.5).to(device)
        self.y = torch.randint(labels, (rows, length)).to(device)
        self.mask = torch.ones_like(self.y, dtype=torch.bool)
        self.device = device

    @staticmethod
    def contenders(device):
        return [
            *backends_of(device),
            *["pytorch-crf"] * bool(find_spec("torchcrf")),
            "torch-struct",
        ]

    def largest_tensor(self, contender):
        """Roughly, in numbers. The peers keep several of that size."""
        rows, length, labels = self.size
        return rows * length * labels ** {"pytorch-crf": 2, "torch-struct": 3}.get(contender, 1)

    def prepare(self, oracle, contender):
        library = {"pytorch-crf": self._pytorch_crf, "torch-struct": self._torch_struct}
        decode, loss = library[contender]() if contender in library else self._ours(contender)
        if oracle.endswith("Viterbi"):
            truth = None if oracle == "Viterbi" else self.y
            return lambda: decode(self.emissions.detach(), truth), lambda y: self._reached(y, truth)
        # With no learning rate a step does all its work, and every contender meets the same scores.
        optimizer = torch.optim.SGD(self.leaves, lr=0.0)
        training = oracle == "training step"

        def step():
            for leaf in self.leaves:
                leaf.grad = None
            value = loss(self.features @ self.weight if training else self.emissions)
            value.backward()
            if training:
                optimizer.step()
            return value

        return step, lambda value: [value, self.leaves[2 * training].grad, self.transitions.grad]

    @torch.no_grad()
    def _reached(self, y, truth):
        y, s = torch.as_tensor(y, device=self.device), sl.Chain(self.emissions, self.transitions)
        return [s.score(y) + (0 if truth is None else s.cost(truth, y))]

    def _with_costs(self, emissions, truth):
        labels = torch.arange(self.size[2], device=self.device)
        return emissions if truth is None else emissions + (truth[:, :, None] != labels)

    def _ours(self, backend):
        def chain(emissions):
            return sl.Chain(emissions, self.transitions, mask=self.mask, backend=backend)

        def decode(emissions, truth):
            s = chain(emissions)
            return s.argmax() if truth is None else s.loss_augmented_argmax(truth)

        return decode, lambda emissions: sl.crf_loss(chain(emissions), self.y)

    def _pytorch_crf(self):
        import torchcrf

        peer = torchcrf.CRF(self.size[2], batch_first=True).to(self.device).requires_grad_(False)
        peer.start_transitions.zero_()
        peer.end_transitions.zero_()
        del peer.transitions
        peer.transitions = self.transitions

        @torch.no_grad()
        def decode(emissions, truth):
            return peer.decode(self._with_costs(emissions, truth), self.mask)

        return decode, lambda emissions: -peer(emissions, self.y, self.mask, reduction="mean")

    def _torch_struct(self):
        import torch_struct

        def edges_of(emissions):  # [next, previous]
            edges = emissions[:, 1:, :, None] + self.transitions.T
            edges[:, 0] += emissions[:, 0, None, :]
            return edges

        def decode(emissions, truth):
            used = torch_struct.LinearChainCRF(edges_of(self._with_costs(emissions, truth))).argmax
            return torch.cat([used[:, :1].sum(2).argmax(2), used.sum(3).argmax(2)], 1)

        def loss(emissions):
            moves = self.transitions[self.y[:, :-1], self.y[:, 1:]].sum(1)
            truth = emissions.gather(2, self.y[:, :, None]).sum((1, 2)) + moves
            return (torch_struct.LinearChainCRF(edges_of(emissions)).partition - truth).mean()

        return decode, loss


class BoxProblem:
    axes = ("B", "side")
    oracles = ("box search", "loss-augmented box search", "box log partition")

    def __init__(self, size, device):
        self.size = size
        self.cells, self.y = [tensor.to(device) for tensor in boxes.random_problem(*size)]

    @staticmethod
    def contenders(device):
        return [*backends_of(device), "broadcast"]

    def largest_tensor(self, contender):
        rows, side = self.size
        return rows * (side**4 // 4 if contender == "broadcast" else side**2)

    def prepare(self, oracle, contender):
        cells, y, ours = self.cells, self.y, contender != "broadcast"

        def structure():
            return sl.Boxes(cells, backend=contender)

        if oracle == "box search":
            call = (lambda: structure().argmax()) if ours else self._broadcast_argmax
            return call, lambda found: [sl.Boxes(cells).score(found)]
        if oracle == "loss-augmented box search":

            def search():
                if ours:
                    return structure().loss_augmented_argmax(y)
                return boxes.broadcast_loss_augmented_argmax(cells, y)

            return search, lambda found: [boxes.augmented_score(cells, y, found)]
        cells = cells.detach().requires_grad_()

        def partition():
            total = structure().log_partition() if ours else boxes.broadcast_log_partition(cells)
            return [total, *torch.autograd.grad(total.sum(), cells)]

        return partition, list

    def _broadcast_argmax(self):
        scores, (x1, y1, x2, y2) = boxes.broadcast_scores(self.cells)
        best = scores.flatten(1).argmax(1)
        lines, columns = best // len(x1), best % len(x1)
        return torch.stack([x1[columns], y1[lines], x2[columns], y2[lines]], 1)


class GridProblem:
    axes = ("B", "side", "K")
    oracles = ("Potts grid search",)

    def __init__(self, size, device):
        self.size, self.unary = size, noisy_regions(*size)[0].to(device)

    @staticmethod
    def contenders(device):
        return backends_of(device)[:1]

    def largest_tensor(self, contender):
        return 2 * self.unary.numel()

    def prepare(self, oracle, contender):
        """The search is approximate, so its answer is the bound, which the back ends agree on."""
        s = sl.Grid(self.unary, potts=0.5, method="messages", backend=contender)
        return s.argmax, lambda _: [s.upper_bound()]
