"""Accuracy, time and peak memory of the `box` commands.

python -m benchmarks.localizer [--sets NAME ...] [--backbones none NAME ...] [--keep DIR]
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import structlearn as sl
from benchmarks.detector import write_set
from benchmarks.harness import data_folder, describe_machine, print_table, run_python


def bccd(_):
    home = data_folder() / "bccd"
    return [home, "--split", "trainval", "--label", "WBC"], [home, "--split", "test"]


def pet_heads(_):
    return [[data_folder() / "pet_heads", "--split", split] for split in ("train", "test")]


def large_objects(folder):
    """The largest object, of any class, in each of 100 Pascal VOC photos. Half are held out.

    Each photo is cut to that object and a random margin.
    """
    home, random, images, objects = (
        data_folder() / "formats/boxes",
        np.random.default_rng(0),
        [],
        [],
    )
    for path, boxes in zip(
        *sl.io.read_boxes(home / "gts/coco_format_v1", images=home / "images"), strict=True
    ):
        box, image = boxes[(boxes[:, 2:] - boxes[:, :2]).prod(1).argmax()], Image.open(path)
        margins = np.tile(box[2:] - box[:2], 2) * random.uniform(0, 0.5, 4) * [-1, -1, 1, 1]
        cut = (box + margins).clip(0, image.size * 2).round()
        images.append(folder / f"{path.stem}.png")
        image.crop(tuple(cut)).save(images[-1], compress_level=0)
        objects.append(([box - np.tile(cut[:2], 2)], ["object"]))
    return [[write_set(folder / f"half-{i}.csv", images[i::2], objects[i::2])] for i in (0, 1)]


SETS = {"bccd": bccd, "pet_heads": pet_heads, "large_objects": large_objects}


def measure(name, backbone, folder):
    (training, test), model = SETS[name](folder), folder / f"{name}-{Path(backbone).name}"
    box = ["-m", "structlearn", "box"]
    options = [] if backbone == "none" else ["--backbone", backbone]
    _, seconds, peak = run_python(*box, "train", *training, "-q", "-o", model, *options)
    text, eval_seconds, _ = run_python(*box, "eval", model, *test, "--json")
    scores = json.loads(text)
    return [
        name,
        backbone,
        scores["images"],
        f"{scores['corloc']:.3f}",
        f"{scores['mean_iou']:.3f}",
        "{corloc:.3f}, {mean_iou:.3f}".format(**scores["mean_box"]),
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
    header = ["Data", "Backbone", "Test images", "CorLoc", "Mean IoU", "The mean box"]
    header += ["train", "train, peak memory", "eval", "Model file"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        runs = [(name, backbone) for backbone in arguments.backbones for name in arguments.sets]
        print_table(header, (measure(*run, folder) for run in runs))


if __name__ == "__main__":
    main()
