"""`structlearn demo`."""

import argparse

from structlearn.cli.common import Commands, add_command
from structlearn.io.output import check_writable


def register(commands: Commands) -> None:
    """Add the `demo` command."""
    parser = add_command(commands, "demo", "train a small tagger and localiser, offline", _demo)
    parser.add_argument(
        "-o",
        "--output",
        default="structlearn-demo.png",
        metavar="PICTURE",
        help="where to draw the localiser's boxes (default: %(default)s)",
    )


def _demo(arguments: argparse.Namespace) -> None:
    from structlearn.tasks.localizing.demo import run_box_demo
    from structlearn.tasks.tagging.demo import UNSEEN_SENTENCES, train_demo_tagger

    check_writable(arguments.output)
    tagger, count = train_demo_tagger()
    print(f"A structured SVM, trained on {count} model-labelled sentences, tags new ones:\n")
    sentences = [sentence.split() for sentence in UNSEEN_SENTENCES]
    for words, tags in zip(sentences, tagger.predict(sentences), strict=True):
        print("  " + " ".join(f"{word}/{tag}" for word, tag in zip(words, tags, strict=True)))

    print("\nAnother learns to find a face among drawn shapes:\n", flush=True)
    scores = run_box_demo(arguments.output)
    print(
        f"  found in {scores['corloc']:.0%} of {scores['images']:.0f} new pictures, "
        f"mean IoU {scores['mean_iou']:.2f}; see {arguments.output}"
    )
