"""The parser and the segmenter, run small."""

import re

import pytest
import torch

from examples import parser, segmenter
from structlearn.errors import FileFormatError
from tests.conformance.test_dependencies import all_trees, is_tree

CROSSING = [
    ("A", "DET", 2),
    ("talk", "NOUN", 3),
    ("is", "VERB", 0),
    ("on", "ADP", 5),
    ("it", "PRON", 2),
]
PLAIN = [("sinh viên", "NOUN", 2), ("đọc", "VERB", 0), ("sách giáo khoa", "NOUN", 2)]
RANGE = "1-2\tboth" + "\t_" * 8 + "\n"


def conllu(*sentences, heads=True):
    text = ""
    for sentence in sentences:
        text += "# a comment\n" + RANGE
        for number, (word, tag, head) in enumerate(sentence, 1):
            tree = [head, "dep" if head else "root"] if heads else ["_", "_"]
            text += "\t".join(map(str, [number, word, "_", tag, "_", "_", *tree, "_", "_"])) + "\n"
        text += "\n"
    return text


@pytest.fixture
def train(tmp_path):
    (tmp_path / "train.conllu").write_text(conllu(CROSSING, PLAIN, PLAIN), "utf-8")
    return str(tmp_path / "train.conllu")


def test_the_parser_fills_in_the_heads_and_keeps_all_else(train, tmp_path):
    blank, output = tmp_path / "blank.conllu", tmp_path / "parsed.conllu"
    blank.write_text(conllu(PLAIN, CROSSING, heads=False), "utf-8")
    parser.main([train, str(blank), "-o", str(output), "--bits", "14", "--non-projective"])
    assert output.read_text("utf-8") == conllu(PLAIN, CROSSING)


def test_the_projective_parser_counts_the_trees_that_it_changes(train, capsys, tmp_path):
    parser.main([train, train, "--bits", "14", "--picture", str(tmp_path / "tree.png")])
    assert (tmp_path / "tree.png").exists()
    printed = capsys.readouterr().out
    assert "1 of 3 training trees were non-projective" in printed
    assert "90.91% of 11 words" in printed


def test_the_nearest_projective_tree_keeps_the_most_arcs():
    projective = torch.tensor(all_trees(4, True, True))
    for heads in torch.tensor(all_trees(4, False, True)):
        nearest = parser.nearest_projective(heads)
        assert is_tree(nearest.tolist(), True, True)
        assert (nearest == heads).sum() == (projective == heads).sum(1).max()


@pytest.mark.parametrize("head", [1, 7, "_", 10**30])
def test_the_parser_names_the_line_of_a_bad_tree(tmp_path, head):
    path = tmp_path / "bad.conllu"
    path.write_text(conllu(PLAIN, [("a", "X", head), ("b", "X", 0)]), "utf-8")
    with pytest.raises(FileFormatError, match=r"bad.conllu:7: .*not a tree"):
        parser.main([str(path), str(path)])


def test_the_parser_on_a_small_treebank(data, capsys):
    files = [
        str(data / f"ud_marathi_ufal/mr_ufal-ud-{part}.conllu.gz") for part in ("train", "dev")
    ]
    parser.main([*files, "--bits", "18", "--passes", "3"])
    assert float(re.search(r"attachment: ([\d.]+)%", capsys.readouterr().out)[1]) > 70


def test_the_segmenter_learns_its_training_file(train, capsys):
    segmenter.main([train, train])
    assert "word F1: 100.00%" in capsys.readouterr().out
