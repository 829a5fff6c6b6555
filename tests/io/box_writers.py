"""Writers of each annotation format, independent of the readers.

A set is {image name: [(class, x1, y1, x2, y2), ...]}, and every image is 200 wide and 100 high.
"""

import csv
import json
from pathlib import Path
from urllib.parse import quote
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


def write_yolo_polygons(root, boxes):
    return _write_yolo_rows(root, boxes, diamond, "")


def write_yolo_poses(root, boxes):
    def pose(x, y, x2, y2):
        return [((x + x2) / 2, (y + y2) / 2), (x2 - x, y2 - y), (x, y2), (0, 0)]

    return _write_yolo_rows(root, boxes, pose, "kpt_shape: [2, 2]\n")


def diamond(x, y, x2, y2):
    return [((x + x2) / 2, y), (x2, (y + y2) / 2), ((x + x2) / 2, y2), (x, (y + y2) / 2)]


def _write_yolo_rows(root, boxes, points, more):
    write_images(root / "images", boxes)
    (root / "labels").mkdir()
    classes = classes_of(boxes)
    names = json.dumps(classes, ensure_ascii=False)
    (root / "data.yaml").write_text(f"train: images\nnames: {names}\n{more}", "utf-8")
    for name, own in boxes.items():
        rows = [
            [classes.index(label), *(v for x, y in points(*box) for v in (x / WIDTH, y / HEIGHT))]
            for label, *box in own
        ]
        text = "".join(" ".join(map(str, row)) + "\n" for row in rows)
        (root / "labels" / f"{Path(name).stem}.txt").write_text(text)
    return root / "data.yaml"


def write_dlib(root, boxes):
    write_images(root, boxes)
    top = Element("dataset")
    images = SubElement(top, "images")
    for name, own in boxes.items():
        image = SubElement(images, "image", file=name)
        for label, x, y, x2, y2 in own:
            numbers = {"top": y, "left": x, "width": x2 - x, "height": y2 - y}
            box = SubElement(image, "box", {key: str(value) for key, value in numbers.items()})
            SubElement(box, "label").text = label
    ElementTree(top).write(root / "set.xml", "iso-8859-1")
    return root / "set.xml"


def write_labelme(root, boxes):
    write_images(root, boxes)
    for name, own in boxes.items():
        shapes = [
            {"label": label, "shape_type": "polygon", "points": diamond(x, y, x2, y2)}
            if number % 2
            else {"label": label, "shape_type": "rectangle", "points": [[x2, y], [x, y2]]}
            for number, (label, x, y, x2, y2) in enumerate(own)
        ]
        content = {"version": "5.4.1", "shapes": shapes, "imagePath": name, "imageData": None}
        (root / f"{Path(name).stem}.json").write_text(json.dumps(content, indent=1))
    return root


def write_label_studio(root, boxes):
    def result(label, x, y, x2, y2):
        value = {"x": x / 2, "y": y, "width": (x2 - x) / 2, "height": y2 - y, "rotation": 0}
        return {"type": "rectanglelabels", "value": value | {"rectanglelabels": [label]}}

    write_images(root / "images", boxes)
    tasks = [
        {
            "data": {"image": f"/data/upload/3/0a1b2c3d-{quote(name)}"},
            "annotations": [{"result": [result(*box) for box in own]}],
        }
        for name, own in boxes.items()
    ]
    (root / "export.json").write_text(json.dumps(tasks, indent=1))
    return root / "export.json"


WRITERS = [
    *(write_voc, write_coco, write_csv, write_yolo, write_yolo_polygons, write_yolo_poses),
    *(write_cvat, write_dlib, write_labelme, write_label_studio),
]
