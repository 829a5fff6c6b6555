"""Accuracy, time and peak memory of the `box` commands, trained and scored on the published splits.

python -m benchmarks.localizer [--sets bccd pet_heads] [--backbones none NAME ...] [--keep DIR]
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.harness import data_folder, describe_machine, print_table, run_python

SETS = {
    "bccd": ["--split", "trainval", "--label", "WBC"],
    "pet_heads": ["--split", "train"],
}


def measure(name, backbone, folder):
    data, model = data_folder() / name, folder / f"{name}-{Path(backbone).name}.safetensors"
    box = ["-m", "structlearn", "box"]
    options = [] if backbone == "none" else ["--backbone", backbone]
    _, seconds, peak = run_python(*box, "train", data, "-q", "-o", model, *SETS[name], *options)
    text, eval_seconds, _ = run_python(*box, "eval", model, data, "--split", "test", "--json")
    scores = json.loads(text)
    return [
        name,
        backbone,
        scores["images"],
        f"{scores['corloc']:.3f}",
        f"{scores['mean_iou']:.3f}",
        f"{seconds:.0f} s",
        f"{peak:,.0f} MB",
        f"{eval_seconds:.0f} s",
        f"{model.stat().st_size / 1e3:,.0f} kB",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--backbones", nargs="+", default=["none", "facebook/dinov2-small"])
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the models in this folder")
    arguments = parser.parse_args()
    print(describe_machine("pillow"))
    header = ["Data", "Backbone", "Test images", "CorLoc", "Mean IoU"]
    header += ["train", "train, peak memory", "eval", "Model file"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        runs = [(name, backbone) for backbone in arguments.backbones for name in arguments.sets]
        print_table(header, (measure(*run, folder) for run in runs))


if __name__ == "__main__":
    main()
