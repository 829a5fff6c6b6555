"""Loads the real data sets that benchmarks and tests share."""

import numpy as np
import torch


def ocr_words(folder):
    """Kassel and Taskar's handwritten words: (xs, ys) of fold 1, and of the other nine."""
    letters = np.load(folder / "ocr_letters" / "letters.npz")
    lengths = letters["lengths"].tolist()
    xs = torch.from_numpy(letters["pixels"]).float().split(lengths)
    ys = torch.from_numpy(letters["labels"]).long().split(lengths)
    parts = [np.flatnonzero(chosen) for chosen in (letters["folds"] == 1, letters["folds"] != 1)]
    return [([xs[i] for i in part], [ys[i] for i in part]) for part in parts]


def treebank(folder, name, part):
    """The path of a Universal Dependencies file, such as ("ud_english_ewt", "train")."""
    return next((folder / name).glob(f"*-ud-{part}.conllu.gz"))


def scenes(folder):
    """Boutell et al.'s photographs: features (n, 294) and labels (n, 6), to train and to test."""
    data = np.load(folder / "scene" / "scene.npz")
    parts = [(data[f"X_{part}"], data[f"y_{part}"]) for part in ("train", "test")]
    return [(torch.from_numpy(xs), torch.from_numpy(ys).long()) for xs, ys in parts]
