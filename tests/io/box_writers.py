"""Writers of each annotation format, independent of the readers.

A set is {image name: [(class, x1, y1, x2, y2), ...]}, and every image is 200 wide and 100 high.
"""

import csv
import json
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

from PIL import Image

WIDTH, HEIGHT = 200, 100


def write_images(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (WIDTH, HEIGHT)).save(folder / name, "PNG")


def classes_of(boxes):
    return sorted({box[0] for own in boxes.values() for box in own})


def write_voc(root, boxes):
    write_images(root / "JPEGImages", boxes)
    (root / "Annotations").mkdir()
    for name, own in boxes.items():
        top = Element("annotation")
        SubElement(top, "filename").text = name
        for label, *corners in own:
            thing = SubElement(top, "object")
            SubElement(thing, "name").text = label
            box = SubElement(thing, "bndbox")
            for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True):
                SubElement(box, tag).text = str(value)
        ElementTree(top).write(root / "Annotations" / f"{Path(name).stem}.xml", "utf-8")
    return root


def write_cvat(root, boxes):
    write_images(root / "images", boxes)
    top = Element("annotations")
    for name, own in boxes.items():
        image = SubElement(top, "image", name=name)
        for box in own:
            keys = ("label", "xtl", "ytl", "xbr", "ybr")
            SubElement(image, "box", dict(zip(keys, map(str, box), strict=True)))
    ElementTree(top).write(root / "annotations.xml", "utf-8")
    return root / "annotations.xml"


def write_coco(root, boxes):
    write_images(root / "images", boxes)
    classes = classes_of(boxes)
    content = {
        "categories": [{"id": 3 * i, "name": name} for i, name in enumerate(classes)],
        "images": [{"id": i, "file_name": name} for i, name in enumerate(boxes)],
        "annotations": [
            {"image_id": i, "category_id": 3 * classes.index(c), "bbox": [x, y, x2 - x, y2 - y]}
            for i, own in enumerate(boxes.values())
            for c, x, y, x2, y2 in own
        ],
    }
    (root / "set.json").write_text(json.dumps(content, indent=1))
    return root / "set.json"


def write_csv(root, boxes):
    write_images(root, boxes)
    with open(root / "set.csv", "w", newline="", encoding="utf-8") as file:
        rows = [(name, *box) for name, own in boxes.items() for box in own]
        csv.writer(file).writerows([("filename", "class", "xmin", "ymin", "xmax", "ymax"), *rows])
    return root / "set.csv"


def write_yolo(root, boxes):
    write_images(root / "images", boxes)
    (root / "labels").mkdir()
    classes = classes_of(boxes)
    (root / "classes.txt").write_text("\n".join(classes), "utf-8")
    for name, own in boxes.items():
        lines = [
            f"{classes.index(c)} {(x + x2) / 2 / WIDTH} {(y + y2) / 2 / HEIGHT} "
            f"{(x2 - x) / WIDTH} {(y2 - y) / HEIGHT}\n"
            for c, x, y, x2, y2 in own
        ]
        (root / "labels" / f"{Path(name).stem}.txt").write_text("".join(lines))
    return root


WRITERS = [write_voc, write_coco, write_csv, write_yolo, write_cvat]
