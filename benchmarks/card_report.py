"""Makes a table and a plot from the result files of `benchmarks.card`.

With no arguments it reads benchmarks/cards, and rewrites the table and plot of docs/gpu.md.
"""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path

from benchmarks.harness import milliseconds, ratio

ROOT = Path(__file__).parents[1]
CARDS, PAGE, PICTURE = ROOT / "benchmarks/cards", ROOT / "docs/gpu.md", ROOT / "docs/cards.png"
SECTION = re.compile(r"(?<=<!-- cards -->\n).*(?=\n<!-- /cards -->)", re.DOTALL)
FUSED = {"cpu": "numba", "cuda": "triton"}
SHOWN = {"loss + backward": "forward-backward", "decoding": "Viterbi"}


def read(paths):
    return [json.loads(path.read_text("utf-8")) for path in sorted(paths)]


def table(header, rows):
    lines = ["| " + " | ".join(cells) + " |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def listed(size):
    return ", ".join(map(str, size))


def fused_row(result, oracle, size, device):
    return find(result, oracle, size, device, FUSED[device])


def find(result, *key):
    fields = "oracle", "size", "device", "contender"
    return next((row for row in result["timings"] if key == tuple(map(row.get, fields))), None)


def details(result):
    """Every timing of one run: a table for each oracle."""
    cells = defaultdict(lambda: defaultdict(dict))
    for row in result["timings"]:
        low, high = row["quartiles"]
        parts = [f"{milliseconds(row['median'])} ±{(high - low) / 2 / row['median']:.0%}"]
        if row["peak_megabytes"] is not None:
            parts.append(f"{row['peak_megabytes']:,.1f} MB")
        fused = fused_row(result, row["oracle"], row["size"], row["device"])
        if fused and fused is not row:
            parts.append(ratio(row["median"], fused["median"]))
        title, name = f"{row['oracle']}: {listed(row['size'])}", "{contender} ({device})"
        cells[title][tuple(row["size"].values())][name.format_map(row)] = ", ".join(parts)
    tables = [
        "Median ± half the interquartile range, peak memory, and times slower than the fused\n"
        "kernels on that device. A dash: left out as too slow or too large."
    ]
    for title, sizes in cells.items():
        names = list(dict.fromkeys(name for found in sizes.values() for name in found))
        rows = [[listed(s), *[sizes[s].get(name, "–") for name in names]] for s in sorted(sizes)]
        tables.append(table([title, *names], rows))
    return "\n\n".join(tables)


def summary(results):
    """A column for each run: its checks, and the chain at the centre size beside its peers."""
    columns = [dict(_summary_of(result)) for result in results]
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[name, *[column.get(name, "–") for column in columns]] for name in names]
    return table(["", *[result["card"] or "no card: the CPU" for result in results]], rows)


def _summary_of(result):
    versions = result["versions"]
    yield "versions", ", ".join(f"{name} {v}" for name, v in versions.items() if v)
    yield "host", f"{result['machine'].split(', Python')[0]}, threads: {result['threads']}"
    size, device = result["centres"][0], "cuda" if result["card"] else "cpu"
    yield listed(size), listed(size.values())
    for name, check in result["checks"].items():
        took = "passed" if check["passed"] else "FAILED"
        if "seconds" in check:
            took = f"{milliseconds(check['seconds'])}, against {milliseconds(check['eager'])} eager"
        yield name, took
    for name, oracle in SHOWN.items():
        if ours := fused_row(result, oracle, size, device):
            yield name, milliseconds(ours["median"])
            peers = {"pytorch-crf there": find(result, oracle, size, device, "pytorch-crf")}
            peers["Numba on the CPU"] = fused_row(result, oracle, size, "cpu")
            for peer, row in peers.items():
                if row and row is not ours:
                    yield f"{name}, against {peer}", ratio(row["median"], ours["median"])


def curves(results):
    """{(oracle, axis): {line: {size: ms}}}, along each axis through the centre."""
    found = defaultdict(lambda: defaultdict(dict))
    for result in results:
        places = {"cuda": result["card"], "cpu": f"the CPU of {result['card'] or 'this run'}"}
        for row in result["timings"]:
            size = row["size"]
            centre = next(each for each in result["centres"] if each.keys() == size.keys())
            for axis in size:
                on_axis = size | {axis: centre[axis]} == centre
                if on_axis and row["contender"] in (*FUSED.values(), "pytorch-crf", "broadcast"):
                    line = f"{row['contender']} on {places[row['device']]}"
                    found[row["oracle"], axis][line][size[axis]] = row["median"] * 1e3
    return found


def plot(results, path):
    """A row of panels for each oracle, and a column for each axis."""
    from matplotlib.figure import Figure

    panels, lines, colours = curves(results), {}, {}
    oracles = list(dict.fromkeys(oracle for oracle, _ in panels))
    figure = Figure(figsize=(12, 2.4 * len(oracles) + 1), layout="constrained")
    for row, oracle in enumerate(oracles):
        for column, axis in enumerate(axis for each, axis in panels if each == oracle):
            panel = figure.add_subplot(len(oracles), 3, 3 * row + column + 1)
            for line, took in panels[oracle, axis].items():
                shape = "s--" if "the CPU" in line else "o-"
                colour = colours.setdefault(line, f"C{len(colours)}")
                points = zip(*sorted(took.items()), strict=True)
                (lines[line],) = panel.loglog(*points, shape, color=colour, markersize=4)
            sizes = sorted({size for took in panels[oracle, axis].values() for size in took})
            panel.set(title=oracle, xlabel=axis, ylabel="ms")
            panel.set_xticks(sizes, map(str, sizes))
            panel.set_xticks([], minor=True)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=80)


def page_for(results):
    """docs/gpu.md with these results."""
    section = "No card has run the whole command yet."
    if results:
        section = f"{summary(results)}\n\n![Time against each size]({PICTURE.name})"
    return SECTION.sub(lambda _: section, PAGE.read_text("utf-8"))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="print these, and leave the docs alone")
    parser.add_argument("--plot", type=Path, help="where to draw the files")
    arguments = parser.parse_args(argv)
    results = read(arguments.files or CARDS.glob("*.json"))
    if arguments.files:
        print(summary(results))
    else:
        PAGE.write_text(page_for(results), "utf-8")
    picture = arguments.plot if arguments.files else PICTURE
    if results and picture:
        plot(results, picture)


if __name__ == "__main__":
    main()
