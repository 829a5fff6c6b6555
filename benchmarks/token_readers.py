"""Each token reader at two sizes: python -m benchmarks.token_readers time|memory.

The sentences are those of the Danish training file, and then ten copies of them.
"""

import argparse
import tempfile
import time
import tracemalloc
from pathlib import Path

from benchmarks.harness import data_folder, describe_machine, milliseconds, print_table, ratio
from structlearn.io import read_tagged
from structlearn.labels import repair
from tests.io.token_writers import WRITERS, doccano

FORMS = ["tabs", "CoNLL-U", "CoNLL-U Plus", "rows of Python lists", "word/TAG", "JSON tokens"]


def measure(path, what):
    """The seconds, or the peak in MB of what Python allocates, to read a file."""
    if what == "memory":
        tracemalloc.start()
    begin = time.perf_counter()
    read_tagged(path)
    seconds, peak = time.perf_counter() - begin, tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return peak if what == "memory" else seconds


def rows(words, labels, what, path):
    show = milliseconds if what == "time" else "{:.1f} MB".format
    for name, writer in [*((name, WRITERS[name][1]) for name in FORMS), ("JSON spans", doccano)]:
        figures = []
        for copies in (1, 10):
            path.write_text(writer(words * copies, labels * copies), "utf-8")
            figures.append(measure(path, what))
        yield name, *map(show, figures), ratio(figures[1], figures[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["time", "memory"])
    parser.add_argument("--sentences", type=int, help="use only so many")
    arguments = parser.parse_args()
    words, labels = read_tagged(data_folder() / "uner_danish_ddt/da_ddt-ud-train.iob2.gz", 3)
    words = [["_".join(word.split()) for word in s] for s in words[: arguments.sentences]]
    labels = [repair(s) for s in labels[: arguments.sentences]]
    print(describe_machine())
    count = sum(map(len, words))
    with tempfile.TemporaryDirectory() as folder:
        header = ["Format", f"{count:,} words", f"{10 * count:,} words", "Ratio"]
        print_table(header, rows(words, labels, arguments.what, Path(folder) / "tokens"))


if __name__ == "__main__":
    main()
