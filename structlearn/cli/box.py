"""`structlearn box`: train, run and score a localiser."""

import argparse
import json
import os
from typing import TYPE_CHECKING

from structlearn.cli import common
from structlearn.errors import FileFormatError, InputError
from structlearn.io.boxes.dataset import BoxSet, read_set
from structlearn.io.boxes.records import FORMATS
from structlearn.io.boxes.sources import Source
from structlearn.io.images import read_image
from structlearn.tasks.solver_names import SOLVERS

if TYPE_CHECKING:
    from structlearn.tasks.localizing.localizer import Localizer


def register(commands: common.Commands) -> None:
    """Add `box` and its three commands."""
    summary = "find an object in images"
    box = commands.add_parser("box", help=summary, description="Find an object in images.")
    actions = box.add_subparsers(required=True, metavar="COMMAND")

    train = common.add_command(actions, "train", "train a localiser on annotated images", _train)
    _add_data_options(train, "the class to find (default: all classes count as one)")
    train.add_argument("--backbone", metavar="NAME", help="a model on Hugging Face, or its folder")
    train.add_argument(
        "--image-size", type=common.count, metavar="S", help="for a backbone (default: 224)"
    )
    train.add_argument(
        "--no-mirror",
        dest="mirror",
        action="store_false",
        help="the object's mirror image is not the object",
    )
    common.add_training_options(train, [name for name in SOLVERS if name != "lbfgs"])

    predict = common.add_command(
        actions, "predict", "print a line of JSON for each image", _predict
    )
    _add_model_options(predict)
    predict.add_argument("images", nargs="+", metavar="IMAGE")
    predict.add_argument("--top", type=common.count, metavar="K", help="also list the K best boxes")
    predict.add_argument("--draw", metavar="DIR", help="save each image with its boxes in DIR")

    score = common.add_command(actions, "eval", "score a localiser on annotated images", _eval)
    _add_model_options(score)
    _add_data_options(score, "the class to score against (default: the model's)")
    score.add_argument("--json", action="store_true", help="print the scores as JSON")


def _add_data_options(parser: argparse.ArgumentParser, label_help: str) -> None:
    formats = "a folder of annotations, their one file, or a YOLO data.yaml"
    parser.add_argument("data", metavar="DATA", help=formats)
    parser.add_argument("--format", choices=FORMATS, help="of DATA (default: told by its marks)")
    parser.add_argument(
        "--split", metavar="NAME", help="such as train or test (default: all images)"
    )
    parser.add_argument("--label", metavar="NAME", help=label_help)
    parser.add_argument("--images", metavar="DIR", help="the images' folder, if not beside DATA")
    parser.add_argument(
        "--keep-difficult", action="store_true", help="count boxes marked difficult as targets"
    )
    common.add_encoding_option(parser)


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument(
        "--backbone", metavar="NAME", help="where the model's backbone has moved to"
    )
    common.add_device_option(parser)


def _train(arguments: argparse.Namespace) -> None:
    if arguments.image_size is not None and arguments.backbone is None:
        raise InputError("--image-size needs --backbone")
    common.check_outputs(arguments, arguments.data)
    images, boxes, summary = _read(arguments, arguments.label)
    common.check_outputs(arguments, *map(str, images))

    from structlearn.tasks.localizing.localizer import Localizer

    settings = common.training_settings(arguments, "backbone", "label", "image_size", "mirror")
    localizer = Localizer(**settings)
    localizer._understood = summary
    common.train_and_save(arguments, localizer, images, boxes)


def _predict(arguments: argparse.Namespace) -> int:
    from structlearn.tasks.localizing.drawing import PictureNames, save_picture

    localizer, failures = _load(arguments), 0
    if arguments.draw is not None:
        os.makedirs(arguments.draw, exist_ok=True)
        names = PictureNames(arguments.draw, [arguments.model, *arguments.images])
    for path in arguments.images:
        try:
            image = read_image(path)
        except (FileFormatError, OSError) as error:
            common.say(f"error: {common.describe_error(error)}")
            failures += 1
            continue
        found = localizer.detect(image, arguments.top or 1)
        boxes, scores = found.boxes.round(1).tolist(), found.scores.round(4).tolist()
        line = {"image": path, "box": boxes[0], "score": scores[0]}
        if arguments.top is not None:
            line |= {"boxes": boxes, "scores": scores}
        if arguments.draw is not None:
            line["drawn"] = os.fspath(names.claim(path))
            save_picture(found.draw(image), line["drawn"])
        print(json.dumps(line, ensure_ascii=False), flush=True)
    return 1 if failures else 0


def _eval(arguments: argparse.Namespace) -> None:
    localizer = _load(arguments)
    label = localizer.label if arguments.label is None else arguments.label
    scores = localizer.evaluate(*_read(arguments, label)[:2])
    if arguments.json:
        print(json.dumps(scores | {"label": label}, ensure_ascii=False))
    else:
        print(
            "CorLoc    {corloc:.3f}\nmean IoU  {mean_iou:.3f}\nimages    {images}".format(**scores)
        )


def _read(arguments: argparse.Namespace, label: str | None) -> BoxSet:
    source = Source(arguments.split, arguments.format, arguments.encoding)
    return read_set(arguments.data, label, source, arguments.images, arguments.keep_difficult)


def _load(arguments: argparse.Namespace) -> "Localizer":
    from structlearn.tasks.localizing.localizer import Localizer

    return Localizer.load(arguments.model, backbone=arguments.backbone, device=arguments.device)
