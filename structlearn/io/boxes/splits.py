"""Picks the annotations of one split."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from structlearn.io.boxes.records import (
    ANNOTATION_FOLDERS,
    Entry,
    Place,
    folded,
    image_id,
    listing,
    same_ending,
)
from structlearn.io.text import read_lines


def choose_entries(
    path: Path, entries: list[Entry], split: str | None, encoding: str | None
) -> list[Entry]:
    """Of the entries in one file, those in a split."""
    if split is None:
        return entries
    if chosen := marked_as(split, entries):
        return chosen
    wanted = _Split(path, split, encoding, {entry.split for entry in entries if entry.split})
    return [entry for entry in entries if any(map(wanted.holds, entry.names))]


def marked_as(split: str, entries: list[Entry]) -> list[Entry]:
    """The entries that say themselves that they are in a split."""
    return [entry for entry in entries if folded(entry.split or "") == folded(split)]


def named_after(split: str, folder: Path, files: list[Path]) -> list[Path]:
    """The files with a split's name in their path, as "train" is in training.xml."""
    word = re.compile(rf"(?<![a-z]){re.escape(folded(split))}(ing)?(?![a-z])")
    return [file for file in files if word.search(folded(str(file.relative_to(folder))))]


def choose_files(
    folder: Path,
    files: list[Path],
    split: str | None,
    encoding: str | None,
    known: Iterable[str] = (),
) -> dict[Path, str]:
    """Of files that describe an image each, those in a split, with the names of their images."""
    names = {file: _image_name(file.relative_to(folder)) for file in files}
    if split is not None:
        folders = {file: set(file.relative_to(folder).parts[:-1]) for file in files}
        files = [file for file in files if split in folders[file]]
        if not files:
            subfolders = {name for name in set().union(*folders.values()) if not is_home(name)}
            wanted = _Split(folder, split, encoding, {*known, *subfolders})
            files = [file for file, name in names.items() if wanted.holds(name)]
            if files and files[0].suffix.lower() != ".txt":  # YOLO has no file for an empty image
                wanted.check_all_found()
    return {file: names[file] for file in files}


def is_home(name: str) -> bool:
    """Whether a folder's name says that it holds annotations."""
    return folded(name) in ANNOTATION_FOLDERS


def _image_name(annotation: Path) -> str:
    """An annotation's path below the last folder of annotations, without its suffix."""
    parts = annotation.with_suffix("").parts
    homes = [index for index, part in enumerate(parts[:-1], 1) if is_home(part)]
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
            parts = image_id(line.removesuffix(".xml").removesuffix(".json"))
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
