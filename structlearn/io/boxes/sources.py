"""Tells the formats apart, and picks the annotations of one split."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from structlearn.io.boxes.coco import read_coco
from structlearn.io.boxes.cvat import read_cvat
from structlearn.io.boxes.markup import parse_xml
from structlearn.io.boxes.records import (
    ANNOTATION_FOLDERS,
    MAX_ANNOTATION_LENGTH,
    Entry,
    Place,
    folded,
    image_id,
    listing,
    same_ending,
)
from structlearn.io.boxes.table import read_table
from structlearn.io.boxes.voc import read_voc
from structlearn.io.boxes.yolo import label_files, read_class_names, read_yolo
from structlearn.io.text import read_lines, read_text

_DEPTH = 4  # of folders searched below the one given
_WHOLE_SETS = (".json", ".csv", ".tsv", ".json.gz", ".csv.gz")


def read_entries(path: Path, split: str | None, encoding: str | None) -> list[Entry]:
    """Every image's annotations in a file or a folder, or those of one split."""
    if path.suffix.lower() in (".yaml", ".yml", ".data") and path.is_file():
        return _read_folder(path.parent, path, split, encoding)  # a YOLO set's settings
    if path.is_dir():
        return _read_folder(path, path, split, encoding)
    entries = _read_file(path, encoding)
    if split is None:
        return entries
    if chosen := _marked_as(split, entries):
        return chosen
    wanted = _Split(path, split, encoding, {entry.split for entry in entries if entry.split})
    return [entry for entry in entries if wanted.holds(entry.names[0])]


def _marked_as(split: str, entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if folded(entry.split or "") == folded(split)]


def _read_file(path: Path, encoding: str | None) -> list[Entry]:
    if not _starts_as_xml(path):
        text = read_text(path, encoding, max_length=MAX_ANNOTATION_LENGTH)
        start = re.search(r"\S", text)
        if start is None:
            raise Place(path).error("the file is empty")
        if start[0] in "{[" or re.search(r'^\s*"images"\s*:', text[:100_000], re.MULTILINE):
            return read_coco(path, text)
        if start[0] != "<":
            return read_table(path, text)
    return _read_xml(path, path.stem, encoding)


def _read_xml(path: Path, name: str, encoding: str | None) -> list[Entry]:
    root = parse_xml(path, encoding)
    if root.tag == "annotation":
        return [read_voc(root, name)]
    if root.tag == "annotations":
        return read_cvat(root)
    raise root.place.error(f"expected <annotation> (Pascal VOC), found <{root.tag:.40}>")


def _starts_as_xml(path: Path) -> bool:
    """Looks at bytes, since an XML file names its own encoding."""
    with open(path, "rb") as file:
        return file.read(200).lstrip().startswith(b"<")


def _read_folder(folder: Path, given: Path, split: str | None, encoding: str | None) -> list[Entry]:
    files = sorted(_walk(folder, _DEPTH), key=lambda file: (len(file.parts), file))
    if marked_up := [file for file in files if file.suffix.lower() == ".xml"]:
        if len(marked_up) == 1 and parse_xml(marked_up[0], encoding).tag == "annotations":
            return read_entries(marked_up[0], split, encoding)
        chosen = _choose(folder, marked_up, split, encoding)
        return [entry for file in chosen for entry in _read_xml(file, chosen[file], encoding)]
    if texts := label_files(files, encoding):
        chosen = _choose(folder, texts, split, encoding)
        homes = {file.parent for file in chosen}
        labels = read_class_names(homes, files + _files_above(folder), given, encoding)
        return [read_yolo(file, chosen[file], labels[file.parent], encoding) for file in chosen]
    whole = [file for file in files if folded(file.name).endswith(_WHOLE_SETS)]
    word = re.compile(rf"(?<![a-z]){re.escape(folded(split or ''))}(?![a-z])")
    named = [file for file in whole if word.search(folded(str(file.relative_to(folder))))]
    if split is not None and len(named) == 1:
        entries = _read_file(named[0], encoding)
        return _marked_as(split, entries) or entries
    if len(whole) == 1:
        return read_entries(whole[0], split, encoding)
    if whole:
        names = listing((str(file.relative_to(folder)) for file in whole), 10)
        raise Place(folder).error(f"name one of the annotation files in this folder: {names}")
    raise Place(folder).error("this folder holds no Pascal VOC, COCO, YOLO or CSV annotations")


def _files_above(folder: Path) -> list[Path]:
    """Where YOLO's class names lie when `folder` is only the part of a set that has the boxes."""
    folder = folder.resolve()
    if any(map(_is_home, folder.parts[-2:])):
        return [file for above in folder.parents[:2] for file in sorted(above.glob("*.*"))]
    return sorted(folder.parent.glob("*.names"))


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    with os.scandir(folder) as found:
        items = [item for item in found if not item.name.startswith((".", "__MACOSX"))]
    for item in items:
        if item.is_file():
            yield Path(item.path)
        elif item.is_dir() and depth and folded(item.name) != "imagesets":
            yield from _walk(Path(item.path), depth - 1)


def _choose(
    folder: Path, files: list[Path], split: str | None, encoding: str | None
) -> dict[Path, str]:
    """Of files that describe an image each, those in a split, with the names of their images."""
    names = {file: _image_name(file.relative_to(folder)) for file in files}
    if split is not None:
        folders = {file: set(file.relative_to(folder).parts[:-1]) for file in files}
        files = [file for file in files if split in folders[file]]
        if not files:
            known = {name for name in set().union(*folders.values()) if not _is_home(name)}
            wanted = _Split(folder, split, encoding, known)
            files = [file for file, name in names.items() if wanted.holds(name)]
            if files and files[0].suffix.lower() == ".xml":  # YOLO has no file for an empty image
                wanted.check_all_found()
    return {file: names[file] for file in files}


def _is_home(name: str) -> bool:
    return folded(name) in ANNOTATION_FOLDERS


def _image_name(annotation: Path) -> str:
    """An annotation's path below the last folder of annotations, without its suffix."""
    parts = annotation.with_suffix("").parts
    homes = [index for index, part in enumerate(parts[:-1], 1) if _is_home(part)]
    return "/".join(parts[max(homes, default=0) :])


class _Split:
    """A list of images: ImageSets/Main/NAME.txt or NAME.txt beside the data, or any file."""

    def __init__(self, data: Path, name: str, encoding: str | None, known: set[str]) -> None:
        home = data if data.is_dir() else data.parent
        folders = [up / "ImageSets" / "Main" for up in (home, home.resolve().parent)]
        folders += [home / "ImageSets", *home.glob("*/ImageSets/Main")]
        lists = [folder / f"{name}.txt" for folder in (*folders, home)] + [Path(name)]
        path = next((path for path in lists if os.path.isfile(path)), None)
        if path is None:
            known = known | {path.stem for folder in folders for path in folder.glob("*.txt")}
            known |= {s for s in ("train", "val", "valid", "test") if (home / f"{s}.txt").exists()}
            others = f"the splits are {listing(known)}" if known else "this data has no splits"
            raise Place(data).error(f"there is no split {name!r}; {others}")
        lines = {n: line.strip() for n, line in enumerate(read_lines(path, encoding), 1)}
        lines = {n: line for n, line in lines.items() if line}
        if all(re.search(r"\s(-1|0|1)$", line) for line in lines.values()):  # a list for one class
            lines = {n: line.rsplit(None, 1)[0] for n, line in lines.items()}
        self._listed = defaultdict(list)
        self._missing = {}
        for number, line in lines.items():
            parts = image_id(line.removesuffix(".xml"))
            self._listed[parts[-1]].append(parts)
            self._missing[parts] = Place(path, number).error(f"{line!r:.80} has no annotation file")

    def holds(self, name: str) -> bool:
        parts = image_id(name)
        matches = [other for other in self._listed.get(parts[-1], []) if same_ending(parts, other)]
        for match in matches:
            self._missing.pop(match, None)
        return bool(matches)

    def check_all_found(self) -> None:
        for error in self._missing.values():
            raise error
