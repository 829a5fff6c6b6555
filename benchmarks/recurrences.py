"""Segments, constituents and alignments beside torch-struct and Biopython, and their growth."""

import warnings

import torch
from Bio import Align

import structlearn as sl
from benchmarks.harness import compare, describe_machine, milliseconds, print_table, ratio
from benchmarks.oracles import check_answer, peak_megabytes
from benchmarks.recurrence_problems import ConstituentProblem, SegmentProblem

PROBLEMS = [
    (SegmentProblem, (8, 40, 4, 9)),
    (ConstituentProblem, (32, 40, 1)),
    (ConstituentProblem, (32, 40, 30)),
]


def beside_torch_struct():
    for kind, size in PROBLEMS:
        problem = kind(size, "cpu")
        for oracle in kind.oracles:
            prepared = {name: problem.prepare(oracle, name) for name in ("numba", "torch-struct")}
            check_answer(*[judge(call()) for call, judge in prepared.values()], oracle)
            ours, theirs = compare({name: call for name, (call, _) in prepared.items()}).values()
            shape = ", ".join(map(str, size))
            yield oracle, shape, milliseconds(ours), ratio(theirs, ours)


def beside_biopython(pairs=32, length=100):
    """Each starts from the letters, and ends with one best alignment of each pair."""
    letters = torch.randint(4, (2, pairs, length))
    texts = [["".join("ACGT"[n] for n in row) for row in side] for side in letters.tolist()]
    table = torch.eye(4) * 3 - 1
    for gaps, gap_open in {"linear": 0.0, "affine": -2.0}.items():
        aligner = Align.PairwiseAligner(mode="global", match_score=2, mismatch_score=-1)
        aligner.open_gap_score, aligner.extend_gap_score = gap_open - 0.5, -0.5

        def alignment(gap_open=gap_open):
            scores = table[letters[0]] @ torch.eye(4)[letters[1]].mT
            return sl.Alignment(scores, gap=-0.5, gap_open=gap_open)

        def peer(aligner=aligner):
            return [aligner.align(*pair)[0] for pair in zip(*texts, strict=True)]

        assert alignment().score(alignment().argmax()).tolist() == [a.score for a in peer()]
        ours, theirs = compare({"ours": lambda: alignment().argmax(), "peer": peer}).values()
        yield gaps, milliseconds(ours), milliseconds(theirs), ratio(theirs, ours)


def segment_losses():
    for length in (128, 1280):
        problem = SegmentProblem((32, length, 8, 17), "cpu")
        y, row = problem.build().sample(1)[0], [f"{length:,}"]
        for loss in (sl.crf_loss, sl.hinge_loss):

            def step(problem=problem, loss=loss, y=y):
                return torch.autograd.grad(loss(problem.build(), y), problem.leaves)

            row += [milliseconds(compare({"": step})[""]), f"{peak_megabytes(step, 'cpu'):.0f} MB"]
        yield row


def main():
    warnings.filterwarnings("ignore", module="torch")
    torch.manual_seed(0)
    print(describe_machine("torch-struct", "biopython"))
    print_table(["Search", "Sizes", "Time", "Against torch-struct"], beside_torch_struct())
    print_table(["Gaps", "`argmax`", "Biopython", "Against it"], beside_biopython())
    header = ["T", "`crf_loss` + backward", "memory", "`hinge_loss` + backward", "memory"]
    print_table(header, segment_losses())


if __name__ == "__main__":
    main()
