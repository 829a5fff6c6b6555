"""`structlearn tag train | predict | eval`."""

import argparse
import json
import os
from typing import Any

from structlearn.cli import common
from structlearn.cli.common import Commands, add_command, say
from structlearn.errors import InputError
from structlearn.io.tokens import FORMATS, TokenFile
from structlearn.labels.schemes import SCHEMES, detect_scheme, scheme_name
from structlearn.tasks.solver_names import LOSS_NAMES, SOLVERS, choose_solver

_FILE_HELP = (
    "a token file (CoNLL-U, columns, JSON Lines, ...), which may be gzipped; - for standard input"
)


def register(commands: Commands) -> None:
    """Add the `tag` commands."""
    parser = commands.add_parser("tag", help="label the words of sentences")
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    train = add_command(actions, "train", "train a tagger", _train)
    train.add_argument("file", metavar="FILE", help=_FILE_HELP)
    _add_file_options(train)
    train.add_argument("--dev", metavar="FILE", help="keep the pass that scores best on this file")
    train.add_argument("--loss", choices=LOSS_NAMES, help="what to minimise (default: hinge)")
    train.add_argument(
        "--scheme", help=f"{', '.join(SCHEMES)} or none (default: told from the labels)"
    )
    train.add_argument("--miss-cost", type=float, metavar="X", help="of calling an entity's word O")
    common.add_training_options(train, [*SOLVERS, "hmm"])

    predict = add_command(actions, "predict", "write a file again, with labels", _predict)
    predict.add_argument("model", metavar="MODEL")
    predict.add_argument(
        "file",
        metavar="FILE",
        nargs="?",
        default="-",
        help=_FILE_HELP + ". It may also be tokenised text, a sentence a line",
    )
    predict.add_argument("-o", "--output", metavar="OUT", help="default: standard output")
    predict.add_argument(
        "--escape-formulas",
        action="store_true",
        help="put a ' before each cell that a spreadsheet would run as a formula",
    )

    evaluate = add_command(actions, "eval", "score a tagger on a labelled file", _evaluate)
    evaluate.add_argument("model", metavar="MODEL")
    evaluate.add_argument("file", metavar="FILE", help=_FILE_HELP)
    evaluate.add_argument(
        "--json", action="store_true", help="print JSON, with scores as fractions"
    )
    evaluate.add_argument("--strict", action="store_true", help="count only well-formed entities")
    for action in (predict, evaluate):
        _add_file_options(action)
        common.add_device_option(action)


def _add_file_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--label",
        metavar="COLUMN",
        help="upos, xpos, another column's name, or its number from 1 "
        "(default: the model's; in training UPOS, or the last)",
    )
    parser.add_argument("--word", metavar="COLUMN", help="default: the first that holds no ids")
    parser.add_argument(
        "--sentence", metavar="COLUMN", help="a column in which a new value starts a new sentence"
    )
    parser.add_argument(
        "--label-names",
        type=lambda names: [name.strip() for name in names.split(",")],
        metavar="NAME,...",
        help="what the labels 0, 1, 2, ... stand for",
    )
    parser.add_argument(
        "--format", choices=FORMATS, default="auto", help="default: told from the content"
    )
    common.add_encoding_option(parser)


def _file_options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = ("encoding", "format", "word", "sentence", "label_names")
    return {name: getattr(arguments, name) for name in names}


def _read(path: str, arguments: argparse.Namespace) -> tuple[TokenFile, tuple[Any, ...]]:
    """A labelled file, and its words and labels."""
    file = TokenFile(path, names=[arguments.label], **_file_options(arguments))
    return file, file.tagged(None if arguments.label is None else file.column(arguments.label))


def _train(arguments: argparse.Namespace) -> None:
    choose_solver(arguments.solver, arguments.loss, others=["hmm"])
    common.check_outputs(arguments, arguments.file, arguments.dev)
    settings = common.training_settings(arguments, "loss", "scheme", "miss_cost")
    scheme = settings.get("scheme", "auto")
    if scheme.lower() == "none":
        scheme = settings["scheme"] = None
    file, (words, labels) = _read(arguments.file, arguments)
    dev = _read(arguments.dev, arguments)[1] if arguments.dev else None
    if not arguments.quiet:
        found = detect_scheme(labels) if scheme == "auto" else scheme and scheme_name(scheme)
        say(file.describe(words, labels, found))

    from structlearn.tasks.tagging import token_files
    from structlearn.tasks.tagging.tagger import Tagger

    tagger = Tagger(**settings)
    chosen = {name: getattr(arguments, name) for name in ("word", "sentence", "label_names")}
    token_files.remember_columns(tagger, file, **chosen)
    common.train_and_save(arguments, tagger, words, labels, dev=dev)


def _predict(arguments: argparse.Namespace) -> None:
    from structlearn.tasks.tagging import token_files
    from structlearn.tasks.tagging.tagger import Tagger

    if arguments.output and os.path.realpath(arguments.output) == os.path.realpath(arguments.model):
        raise InputError(f"{arguments.output}: writing here would destroy the model")
    tagger = Tagger.load(arguments.model, device=arguments.device)
    token_files.predict_file(
        tagger,
        arguments.file,
        arguments.output,
        arguments.label,
        arguments.escape_formulas,
        **_file_options(arguments),
    )


def _evaluate(arguments: argparse.Namespace) -> None:
    from structlearn.tasks.tagging import token_files
    from structlearn.tasks.tagging.tagger import Tagger

    tagger = Tagger.load(arguments.model, device=arguments.device)
    scores = token_files.evaluate_file(
        tagger, arguments.file, arguments.label, arguments.strict, **_file_options(arguments)
    )
    if arguments.json:
        print(json.dumps(scores, ensure_ascii=False))
        return
    width = max(len(label) for label in ["label", *scores["labels"]])
    print(f"{'label':{width}}  precision  recall      F1  support")
    for label, row in scores["labels"].items():
        print(
            f"{label:{width}}",
            "{precision:10.2%} {recall:7.2%} {f1:7.2%} {support:8,}".format(**row),
        )
    print("\naccuracy {accuracy:.2%} on {tokens:,} words".format(**scores))
    if scores["scheme"]:
        print("entity F1 {f1:.2%}, precision {precision:.2%}, recall {recall:.2%}".format(**scores))
    if unseen := scores["tokens_with_unseen_label"]:
        print(f"{unseen:,} words have a label never seen in training, and count as errors")
