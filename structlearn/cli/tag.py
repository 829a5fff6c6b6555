"""`structlearn tag train | predict | eval`."""

import argparse
import json
import os

from structlearn.cli import common
from structlearn.cli.common import Commands, add_command, say
from structlearn.errors import InputError
from structlearn.io.token_layout import FORMATS
from structlearn.io.tokens import TokenFile
from structlearn.tasks.solver_names import LOSS_NAMES, SOLVERS, choose_solver

_FILE_HELP = "a CoNLL-U or column file, which may be gzipped; - for standard input"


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
        "--scheme", help="BIO, IOB1, BIOES, BILOU or none (default: told from the labels)"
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
    parser.add_argument(
        "--word", metavar="COLUMN", help="default: the first that does not number the words"
    )
    parser.add_argument(
        "--format", choices=FORMATS, default="auto", help="default: told from the content"
    )
    common.add_encoding_option(parser)


def _file_options(arguments: argparse.Namespace) -> dict[str, str]:
    return {"encoding": arguments.encoding, "format": arguments.format, "word": arguments.word}


def _train(arguments: argparse.Namespace) -> None:
    choose_solver(arguments.solver, arguments.loss, others=["hmm"])
    common.check_outputs(arguments, arguments.file, arguments.dev)
    file = TokenFile(arguments.file, **_file_options(arguments))
    column = file.column(arguments.label)
    words, labels = file.tagged(column)
    dev = None
    if arguments.dev:
        dev_file = TokenFile(arguments.dev, **_file_options(arguments))
        dev = dev_file.tagged(dev_file.column(arguments.label))
    if not arguments.quiet:
        say(
            f"read {len(words):,} sentences, {sum(map(len, words)):,} words and "
            f"{len(set().union(*labels)):,} labels from {file.layout.title(column)}"
        )

    from structlearn.tasks.tagging.tagger import Tagger

    settings = common.training_settings(arguments, "loss", "scheme", "miss_cost")
    if settings.get("scheme", "").lower() == "none":
        settings["scheme"] = None
    tagger = Tagger(**settings)
    tagger._columns = {
        "format": file.layout.format,
        "width": file.layout.width,
        "label": file.layout.name_of(column),
        "word": arguments.word,
    }
    common.train_and_save(arguments, tagger, words, labels, dev=dev)


def _predict(arguments: argparse.Namespace) -> None:
    from structlearn.tasks.tagging import token_files
    from structlearn.tasks.tagging.tagger import Tagger

    if arguments.output and os.path.realpath(arguments.output) == os.path.realpath(arguments.model):
        raise InputError(f"{arguments.output}: writing here would destroy the model")
    tagger = Tagger.load(arguments.model, device=arguments.device)
    token_files.predict_file(
        tagger, arguments.file, arguments.output, arguments.label, **_file_options(arguments)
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
