"""How the time and memory of reading box annotations grow with the set, for each format.

python -m benchmarks.box_files [--images 300] [--boxes 10]
"""

import argparse
import json
import os
import random
import tempfile
from pathlib import Path
from unittest import mock

from PIL import Image

from benchmarks.harness import describe_machine, print_table, ratio, run_python
from tests.io import box_writers

READ = """
import resource, sys, time
from PIL import Image
from structlearn.io import read_boxes
Image.init()
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
before, begin = peak(), time.process_time()
_, boxes = read_boxes(sys.argv[1])
print([sum(map(len, boxes)), time.process_time() - begin, peak() - before])
"""


def link_images(folder, names):
    """One picture under all the names, since encoding each would take longer than the reading."""
    folder.mkdir(parents=True, exist_ok=True)
    first, *others = (folder / name for name in names)
    Image.new("RGB", (box_writers.WIDTH, box_writers.HEIGHT)).save(first)
    for path in others:
        os.link(first, path)


def measure(write, images, boxes):
    """The seconds of reading, and the megabytes that it adds to the process's peak."""
    draw = random.Random(0).randrange
    annotations = {
        f"{image}.png": [
            ("ab"[draw(2)], draw(90), draw(40), draw(100, 200), draw(50, 100)) for _ in range(boxes)
        ]
        for image in range(images)
    }
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(box_writers, "write_images", link_images),
    ):
        text, _, _ = run_python("-c", READ, write(Path(scratch), annotations))
    count, seconds, megabytes = json.loads(text)
    assert count == images * boxes
    return seconds, megabytes


def rows(images, boxes):
    for write in box_writers.WRITERS:
        (usual, less), (large, more) = (measure(write, n, boxes) for n in (images, 10 * images))
        times = f"{usual:.2f} s", f"{large:.2f} s", ratio(large, usual)
        yield [write.__name__.removeprefix("write_"), *times, f"{less:.0f} MB", f"{more:.0f} MB"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=300)
    parser.add_argument("--boxes", type=int, default=10, help="in each image")
    arguments = parser.parse_args()
    print(describe_machine("pillow"))
    header = ["Format", f"{arguments.images:,} images", "Ten times as many", "Ratio"]
    print_table([*header, "Memory", "At ten times"], rows(arguments.images, arguments.boxes))
