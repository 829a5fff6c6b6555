"""`structlearn.compat.CRF` beside the pytorch-crf that it stands in for."""

import argparse

import torch
import torchcrf

from benchmarks.harness import compare, describe_machine, milliseconds, print_table, ratio
from structlearn.compat import CRF

SIZES = [(32, 128, 17), (32, 128, 49), (1, 25, 17)]


def against_peer(rows, length, labels, batch_first):
    torch.manual_seed(0)
    ours, peer = CRF(labels, batch_first), torchcrf.CRF(labels, batch_first)
    ours.load_state_dict(peer.state_dict())
    shape = (rows, length) if batch_first else (length, rows)
    emissions = torch.randn(*shape, labels, requires_grad=True)
    tags, mask = torch.randint(labels, shape), torch.ones(shape, dtype=torch.bool)

    def training(crf):
        leaves = [emissions, *crf.parameters()]

        def step():
            for leaf in leaves:
                leaf.grad = None
            loss = -crf(emissions, tags, mask, reduction="mean")
            loss.backward()
            return loss, emissions.grad

        return step

    def decoding(crf):
        return torch.no_grad()(lambda: crf.decode(emissions, mask))

    torch.testing.assert_close(training(ours)(), training(peer)(), rtol=1e-4, atol=1e-4)
    assert decoding(ours)() == decoding(peer)()
    cells = [f"{rows}, {length}, {labels}", batch_first]
    for task in (training, decoding):
        took = compare({"ours": task(ours), "peer": task(peer)})
        cells += [milliseconds(took["ours"]), ratio(took["peer"], took["ours"])]
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=3, metavar=("B", "T", "K"), help="only this size")
    size = parser.parse_args().size
    torch.set_num_threads(2)
    print(describe_machine("pytorch-crf"))
    against = "against pytorch-crf"
    header = ["B, T, K", "`batch_first`", "loss + backward", against, "`decode`", against]
    sizes = [size] if size else SIZES
    print_table(header, (against_peer(*each, first) for each in sizes for first in (True, False)))


if __name__ == "__main__":
    main()
