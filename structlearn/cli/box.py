"""`structlearn box`: train, run and score a localiser."""

import argparse
import json
from typing import Any

from PIL import Image

from structlearn.cli import common, images


def register(commands: common.Commands) -> None:
    """Add `box` and its three commands."""
    description = "Find one object in each image. For several, or none, see `structlearn detect`."
    box = commands.add_parser("box", help="find one object in each image", description=description)
    actions = box.add_subparsers(required=True, metavar="COMMAND")

    train = common.add_command(actions, "train", "train a localiser on annotated images", _train)
    images.add_training_options(train)
    train.add_argument(
        "--label", metavar="NAME", help="the class to find (default: all classes count as one)"
    )

    predict = common.add_command(
        actions, "predict", "print a line of JSON for each image", _predict
    )
    images.add_prediction_options(predict)
    predict.add_argument("--top", type=common.count, metavar="K", help="also list the K best boxes")

    score = common.add_command(actions, "eval", "score a localiser on annotated images", _eval)
    images.add_model_options(score)
    images.add_data_options(score)
    score.add_argument(
        "--label", metavar="NAME", help="the class to score against (default: the model's)"
    )
    score.add_argument("--json", action="store_true", help="print the scores as JSON")


def _train(arguments: argparse.Namespace) -> None:
    data = images.training_data(arguments, None if arguments.label is None else [arguments.label])

    from structlearn.tasks.localizing.localizer import Localizer

    localizer = Localizer(**images.training_settings(arguments, "label"))
    localizer._understood = data.summary
    common.train_and_save(arguments, localizer, *data.unlabelled())


def _predict(arguments: argparse.Namespace) -> int:
    from structlearn.tasks.localizing.localizer import Localizer

    localizer = images.load(Localizer, arguments)

    def predict(_: str, image: Image.Image) -> tuple[Any, dict[str, Any]]:
        found = localizer.detect(image, arguments.top or 1)
        boxes, scores = found.boxes.round(1).tolist(), found.scores.round(4).tolist()
        others = {} if arguments.top is None else {"boxes": boxes, "scores": scores}
        return found, {"box": boxes[0], "score": scores[0]} | others

    return images.predict_each(arguments, predict)


def _eval(arguments: argparse.Namespace) -> None:
    from structlearn.tasks.localizing.localizer import Localizer

    localizer = images.load(Localizer, arguments)
    label = localizer.label if arguments.label is None else arguments.label
    data = images.read_data(arguments, None if label is None else [label]).unlabelled()
    scores, mean_box = localizer.evaluate(*data), localizer.evaluate_mean_box(*data)
    if arguments.json:
        print(json.dumps(scores | {"label": label, "mean_box": mean_box}, ensure_ascii=False))
        return
    for title, name in ("CorLoc", "corloc"), ("mean IoU", "mean_iou"):
        beside = f"  (the mean training box: {mean_box[name]:.3f})" if mean_box else ""
        print(f"{title:10}{scores[name]:.3f}{beside}")
    print(f"images    {scores['images']}")
