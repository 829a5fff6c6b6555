"""Entity F1 on Danish with a fine-tuned backbone, beside the default tagger's.

python -m benchmarks.backbone [--backbone NAME] [--passes 1] [--device cuda] [--keep FILE]

The defaults are as little training as one CPU core does in about twenty minutes.
"""

import argparse
import tempfile
from pathlib import Path

import structlearn as sl
from benchmarks.harness import data_folder, describe_machine, print_table


def danish(part):
    path = data_folder() / "uner_danish_ddt" / f"da_ddt-ud-{part}.iob2.gz"
    return sl.io.read_tagged(path, label=3)


def rows(taggers, path, device):
    """Each tagger is scored as it comes back from its file."""
    train, dev, test = map(danish, ("train", "dev", "test"))
    for name, tagger in taggers.items():
        tagger.fit(*train, dev=dev).save(path)
        loaded = sl.Tagger.load(path, device=device)
        yield [name, f"{100 * loaded.score(*test):.2f}", f"{path.stat().st_size / 1e6:,.1f} MB"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="google-bert/bert-base-multilingual-cased")
    parser.add_argument("--passes", type=int, default=1)
    parser.add_argument("--frozen-layers", type=int, default=4)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="leave the backbone's model here")
    arguments = parser.parse_args()
    tuned = sl.Tagger(
        backbone=arguments.backbone,
        max_passes=arguments.passes,
        frozen_layers=arguments.frozen_layers,
        lr=8e-5,
        batch_size=12,
        device=arguments.device,
        progress=True,
    )
    print(describe_machine("transformers"))
    taggers = {"default": sl.Tagger(), arguments.backbone: tuned}
    with tempfile.TemporaryDirectory() as scratch:
        path = arguments.keep or Path(scratch) / "model"
        print_table(["Tagger", "Test F1", "Model file"], rows(taggers, path, arguments.device))


if __name__ == "__main__":
    main()
