"""Accuracy, time and peak memory of the `detect` commands.

python -m benchmarks.detector [--sets bccd pets photos] [--backbones none NAME ...] [--keep DIR]
python -m benchmarks.detector --memory 100 1000    # peak memory by the number of drawn images
"""

import argparse
import os
import tempfile
import warnings
from pathlib import Path

import numpy as np
from PIL import Image

import structlearn as sl
from benchmarks.harness import data_folder, describe_machine, print_table, run_python

DETECT = ["-m", "structlearn", "detect"]


def write_set(path, images, objects):
    """As a CSV file. The images stay where they are."""
    lines = ["image,class,xmin,ymin,xmax,ymax"]
    for image, (boxes, labels, *_) in zip(images, objects, strict=True):
        rows = [[label, *box] for box, label in zip(boxes, labels, strict=True)] or [[""] * 5]
        lines += [",".join(map(str, [image, *row])) for row in rows]
    path.write_text("\n".join(lines))
    return path


def bccd(_):
    return [[data_folder() / "bccd", "--split", split] for split in ("trainval", "test")]


def pets(folder):
    """Cats' and dogs' heads, with blood smears as empty images: 40 to train on, and 72 to test."""
    for own, other, count in ("train", "trainval", 40), ("test", "test", 72):
        images, objects = sl.io.read_objects(data_folder() / "pet_heads", split=own)
        smears = sl.io.read_objects(data_folder() / "bccd", split=other)[0][:count]
        yield [write_set(folder / f"pets-{own}.csv", images + smears, objects + [([], [])] * count)]


def photos(folder):
    """Pascal VOC's 20 classes in 100 photos, of which every fourth is held out."""
    home = data_folder() / "formats" / "boxes"
    pairs = sl.io.read_objects(home / "gts" / "coco_format_v1", images=home / "images")
    for held_out in False, True:
        parts = ([x for i, x in enumerate(each) if (i % 4 == 0) == held_out] for each in pairs)
        yield [write_set(folder / f"photos-{held_out}.csv", *parts)]


SETS = {"bccd": bccd, "pets": pets, "photos": photos}


def train(data, model, *options):
    before = os.times()
    _, seconds, peak = run_python(*DETECT, "train", *data, "-q", "-o", model, *options)
    cpu = sum(os.times()[2:4]) - sum(before[2:4])
    return [f"{seconds:.0f} s", f"{cpu:.0f} s", f"{peak:,.0f} MB"]


def measure(name, backbone, folder):
    (training, test), model = SETS[name](folder), folder / f"{name}-{Path(backbone).name}"
    costs = train(training, model, *([] if backbone == "none" else ["--backbone", backbone]))
    images, objects = sl.io.read_objects(test[0], split=test[2] if test[1:] else None)
    detector = sl.Detector.load(model)
    found = detector.predict(images, 0)
    report = sl.metrics.detection_report(objects, found, min_confidence=detector.threshold_)
    note = listed(report.average_precision) if name != "photos" else ""
    if name == "bccd":
        note += "; only where the class is marked: " + listed(where_marked(objects, found))
    if name == "pets":
        note += "; " + heads_and_smears(objects, found, detector.threshold_)
    shares = [f"{share:.3f}" for share in (report.mean_ap, *report.overall[:2])]
    return [name, backbone, *shares, note, *costs, f"{model.stat().st_size / 1e3:,.0f} kB"]


def listed(precisions):
    return ", ".join(f"{label} {value:.3f}" for label, value in precisions.items())


def where_marked(objects, found):
    """Each class's AP on the images that have a box of it, as `read_boxes` gives them."""
    precisions = {}
    for label in sorted({label for own in objects for label in own.labels}):
        pairs = [pair for pair in zip(objects, found, strict=True) if label in pair[0].labels]
        report = sl.metrics.detection_report(*zip(*pairs, strict=True))
        precisions[label] = report.average_precision[label]
    return precisions


def heads_and_smears(objects, found, threshold):
    heads, smears = [], []
    for own, (boxes, _, scores) in zip(objects, found, strict=True):
        sure = boxes[scores >= threshold]
        if own.labels:
            heads.append(bool((sl.box_iou(sure[:, None], own.boxes) >= 0.5).any()))
        else:
            smears.append(len(sure) == 0)
    found, clear = (f"{sum(each)} of {len(each)}" for each in (heads, smears))
    return f"{found} heads found, no box on {clear} smears"


def memory(count, folder):
    """On noise with up to three squares, whose features take about as much room as a photo's."""
    random, images, objects = np.random.default_rng(0), [], []
    for number in range(count):
        pixels = random.integers(60, 140, (120, 160, 3), dtype=np.uint8)
        boxes, labels = [], random.integers(3, size=number % 4).tolist()
        for slot, label in enumerate(labels):
            x, y, side = (
                50 * slot + random.integers(20),
                random.integers(90),
                random.integers(12, 30),
            )
            pixels[y : y + side, x : x + side, label] += 80
            boxes.append([x, y, x + side, y + side])
        images.append(folder / f"{number}.png")
        Image.fromarray(pixels).save(images[-1], compress_level=0)
        objects.append((boxes, labels))
    return [count, *train([write_set(folder / "drawn.csv", images, objects)], folder / "drawn")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--backbones", nargs="+", default=["none", "facebook/dinov2-small"])
    parser.add_argument("--memory", nargs="+", type=int, metavar="IMAGES")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the models in this folder")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", sl.errors.DataWarning)
    print(describe_machine("pillow"))
    costs = ["train", "train, CPU", "train, peak memory"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        if arguments.memory:
            print_table(["Images", *costs], (memory(count, folder) for count in arguments.memory))
            return
        header = ["Data", "Backbone", "Mean AP", "Precision", "Recall", "AP", *costs, "Model file"]
        runs = [(name, backbone) for backbone in arguments.backbones for name in arguments.sets]
        print_table(header, (measure(*run, folder) for run in runs))


if __name__ == "__main__":
    main()
