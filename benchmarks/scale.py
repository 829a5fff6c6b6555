"""How the time and memory of `tag train` and `tag predict` grow with copies of EWT."""

import argparse
import gzip
import re
import tempfile
from pathlib import Path

from benchmarks.data import treebank
from benchmarks.harness import data_folder, describe_machine, print_table, run_python

WORD_LINE = re.compile(r"^\d+\t", re.MULTILINE)


def copies(part, count, path):
    """Write a part of EWT `count` times over, and return its number of words."""
    text = gzip.decompress(treebank(data_folder(), "ud_english_ewt", part).read_bytes()).decode()
    with open(path, "w", encoding="utf-8") as file:
        file.writelines([text] * count)
    return count * len(WORD_LINE.findall(text))


def rows(folder):
    text, model = folder / "text.conllu", folder / "model"
    train = ["train", text, "-o", model, "-q"]
    predict = ["predict", model, text, "-o", folder / "out"]
    for command, part, counts in [(train, "train", (1, 10)), (predict, "test", (1, 10, 100))]:
        for count in counts:
            words = copies(part, count, text)
            _, seconds, peak = run_python("-m", "structlearn", "tag", *command)
            yield [
                f"`tag {command[0]}`",
                count,
                f"{words:,}",
                f"{seconds:.1f} s",
                f"{peak:,.0f} MB",
            ]


def many_labels(folder):
    path = treebank(data_folder(), "ud_lithuanian_alksnis", "train")
    command = ["train", path, "-o", folder / "model", "-q", "--label", "xpos", "--loss", "crf"]
    _, seconds, peak = run_python("-m", "structlearn", "tag", *command)
    yield ["`tag train --loss crf`, 523 labels", 1, "17,508", f"{seconds:.1f} s", f"{peak:,.0f} MB"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--many-labels", action="store_true", help="Lithuanian XPOS instead")
    arguments = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        found = many_labels(folder) if arguments.many_labels else rows(folder)
        print_table(["Command", "Copies", "Words", "Time", "Peak memory"], found)
