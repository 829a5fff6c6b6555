"""Each token format is read rightly, written back, or refused by name."""

import json
import random
import subprocess
import sys
import warnings

import pytest

from structlearn.errors import DataWarning, FileFormatError, StructlearnError
from structlearn.io import read_tagged
from structlearn.io.tokens import TokenFile
from tests.io.test_tokens import write as write
from tests.io.token_writers import WRITERS

pytestmark = pytest.mark.filterwarnings("error::structlearn.errors.DataWarning")

WORDS = [["Ana", "Lima", "sails", "home"], ["To", "Oslo", "now"]]
LABELS = [["B-PER", "I-PER", "O", "O"], ["O", "B-LOC", "O"]]
TEXTS = ["Ana Lima sails home", "To Oslo now"]
PAIRS = list(zip(WORDS, LABELS, strict=True))


def lines(form, between="\n", above=""):
    """A line for each word, from its sentence {s}, its number {n}, itself {w} and its label {l}."""
    return between.join(
        above.format(s=s)
        + "".join(
            form.format(s=s, n=n, w=word, l=label) + "\n"
            for n, (word, label) in enumerate(zip(*pair, strict=True), 1)
        )
        for s, pair in enumerate(PAIRS, 7)
    )


def rows(form, cell=" ".join):
    return "".join(form.format(w=cell(words), l=cell(labels)) + "\n" for words, labels in PAIRS)


def inline(form):
    return "".join(" ".join(map(form.format, *pair)) + "\n" for pair in PAIRS)


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def with_spans(key, span, **more):
    found = [span(0, 8, "PER"), span(3, 7, "LOC")]
    return json_lines(*({"text": t, key: [s]} | more for t, s in zip(TEXTS, found, strict=True)))


FORMS = {
    "a comment with a tab": lines("{w}\t{l}", above="# id {s}\tdomain=x\n"),
    "two hashes and a tab": lines("{w}\t{l}", above="## s{s}\tthe text\n"),
    "a setting with a tab": lines("{w}\t{l}", above="#id={s}\tdomain=x\n"),
    "a comment with a tab above spaces": lines("{w} _ _ {l}", above="# id {s}\tdomain=x\n"),
    "quoted words": lines('"{w}"\t{l}'),
    "labels first": lines("{l}\t{w}"),
    "a sentence id first": lines("{s},{w},{l}", between=""),
    "a document id and blank lines": lines("doc_{s} {w} {l}"),
    "ids of words": lines("s{s}-{n}\t{w}\t{l}"),
    "ids and numbers": lines("news/{s} 0 {n} {w} {l}"),
    "numbers that restart": lines("{n}\t{w}\t{l}", between=""),
    "a range among numbers": lines("{n}\t{w}\t{l}", above="1-2\tboth\t_\n"),
    "sentence_idx": "sentence_idx,word,tag\n" + lines("{s},{w},{l}", between=""),
    "an id of another name": "utt,word,tag\n" + lines("u{s},{w},{l}", between=""),
    "documents and sentences": "doc_id,sent_id,word,tag\n" + lines("{s},1,{w},{l}", between=""),
    "the text beside each word": "text,token,tag\n" + lines("the {s} of it,{w},{l}"),
    "an unknown name for the words": "id,char,label\n" + lines("{n},{w},{l}"),
    "rows under an unknown name": "review,ner_tags\n" + rows("{w},{l}"),
    "token and class": "token,class\n" + lines("{w},{l}"),
    "quoted tabs": lines('"{w}"\t"{l}"'),
    "quoted spaces under a header": '"word" "tag"\n' + lines('"{w}" "{l}"'),
    "CoNLL-U Plus": "# global.columns = ID FORM A:NE\n"
    + lines("{n}\t{w}\t{l}", above="1-2\tboth\t_\n"),
    "CoNLL-U Plus without ids": "# global.columns = LEMMA FORM A:NE\n" + lines("x\t{w}\t{l}"),
    "word/TAG": "# a title\n" + inline("{}/{}"),
    "word_TAG": inline("{}_{}"),
    "word|POS|TAG": inline("{}|X|{}"),
    "rows of lists": "tokens,ner_tags\n" + rows('"{w}","{l}"', repr),
    "rows of lists without a header": rows('"{w}","{l}"', repr),
    "rows of lists between tabs": "tags\twords\n" + rows("{l}\t{w}", json.dumps),
    "rows of text": "A title\nsentence;labels\n" + rows("{w};{l}"),
    "rows of text without a header": rows("{w}\t{l}"),
    "rows of text and commas": rows("{w},{l}"),
    "JSON tokens": json_lines(*({"tokens": w, "pos": w, "ner_tags": s} for w, s in PAIRS)),
    "JSON of other keys": json_lines(*({"x": w, "y": s} for w, s in PAIRS)),
    "JSON text and tags": json_lines(*({"text": " ".join(w), "tags": s} for w, s in PAIRS)),
    "doccano": with_spans("label", lambda *span: span, Comments=[]),
    "doccano with relations": with_spans(
        "entities", lambda a, b, c: {"id": 1, "label": c, "start_offset": a, "end_offset": b}
    ),
    "Prodigy": with_spans("spans", lambda a, b, c: {"start": a, "end": b, "label": c}, label="X"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_sentences(write, form):
    assert read_tagged(write(FORMS[form])) == (WORDS, LABELS)


@pytest.mark.parametrize("form", FORMS)
def test_a_file_to_be_tagged_gives_the_same_words(write, form):
    file = TokenFile(write(FORMS[form]), known_labels={"B-PER", "I-PER", "B-LOC", "O"})
    assert [file.words(sentence) for sentence in file if sentence.rows] == WORDS


@pytest.mark.parametrize(
    ("content", "words", "labels"),
    [
        ("a\tB-X\n \tI-X\n\n \tO\n", [["a", " "], [" "]], [["B-X", "I-X"], ["O"]]),
        ("a O\n  O\nb O\n\u3000 O\n", [["a", " ", "b", "\u3000"]], [["O"] * 4]),
        ('a,O\n" ",O\n', [["a", " "]], [["O", "O"]]),
        ('a\tX\n""""\tY\n', [["a", '"']], [["X", "Y"]]),
        ('"a"\tX\n"\tY\n', [['"a"', '"']], [["X", "Y"]]),
        ("# 1\tN\n2\tN\n", [["# 1", "2"]], [["N", "N"]]),
        ("Der\tART\nText\tNE\nUlm\tNE\n", [["Der", "Text", "Ulm"]], [["ART", "NE", "NE"]]),
        ("9 a X\n4 b Y\n7 c X\n1 d Y\n", [["9", "4", "7", "1"]], [["X", "Y", "X", "Y"]]),
        ("1 a X\n\n1 b X\n\n1 c X\n2 d X\n", [["a"], ["b"], ["c", "d"]], [["X"], ["X"], ["X"] * 2]),
        ("word,tag,class\na,X,1\n", [["a"]], [["X"]]),
        ("Hà Nội\tN p\nđi ra\tV p\n", [["Hà Nội", "đi ra"]], [["N p", "V p"]]),
        ("1/2/NUM //SYM cup/N\n", [["1/2", "/", "cup"]], [["NUM", "SYM", "N"]]),
        ("[\tX\n{\tY\n", [["[", "{"]], [["X", "Y"]]),
        ("a\tCase=Nom\tN=1\nb\tCase=Acc\tN=2\n", [["a", "b"]], [["N=1", "N=2"]]),
    ],
)
def test_what_only_resembles_a_mark_is_a_word(write, content, words, labels):
    assert read_tagged(write(content)) == (words, labels)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("Wort,Etikett\n" + lines("{w},{l}"), {"label": "Etikett"}),
        (lines("{w},{l},s{s}", between=""), {"sentence": 3, "label": 2}),
        (lines("x,{w},{l}", between="", above="").replace("x,", "y,", 4), {"sentence": 1}),
        (json_lines(*({"y": s, "x": w} for w, s in PAIRS)), {"word": "x", "label": "y"}),
        (
            with_spans("marks", lambda *span: span).replace('"text"', '"body"'),
            {"word": "body", "label": "marks"},
        ),
        (
            json_lines(
                {"tokens": WORDS[0], "tags": [1, 2, 0, 0]}, {"tokens": WORDS[1], "tags": [0, 3, 0]}
            ),
            {"label_names": ["O", "B-PER", "I-PER", "B-LOC"]},
        ),
        (lines("{w}\tw[0]={w}\t{l}"), {"format": "columns"}),
    ],
)
def test_an_option_settles_it(write, content, options):
    assert read_tagged(write(content), **options) == (WORDS, LABELS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lines("{l}\tw[0]={w}\tlen=3"), "CRFsuite.*--format"),
        (lines("{l}\tw={w}\tlen=3"), "CRFsuite"),
        (lines("{l}\t{w}:1\tcap:0.5"), "CRFsuite"),
        (inline("{}_{}").replace("-", "_"), "the labels hold a _ too"),
        (lines("{n} qid:{s} 4:1"), "SVM-HMM"),
        ("#FORMAT=WebAnno TSV 3.3\n\n" + lines("{s}-{n}\t0-1\t{w}\t_"), "WebAnno.*CoNLL 2002"),
        ("T1\tPER 0 8\tAna Lima\n", "brat"),
        ('<?xml version="1.0"?>\n<a b="c"/>\n', "XML"),
        ("(S (NP Ana) (VP sails))\n", "trees"),
        (json.dumps([{"tokens": WORDS[0]}]), "not JSON Lines"),
        (json.dumps({"tokens": WORDS[0]}, indent=1), "not JSON Lines"),
        (json_lines([TEXTS[0], {"entities": []}]), "not JSON Lines"),
        ("{'tokens': ['a'], 'tags': ['O']}\n", ":1: this line is not valid JSON"),
        (FORMS["JSON tokens"] + '{"tokens": ["\\ud83d"]}', ":3: this line is not valid JSON"),
        (FORMS["JSON tokens"] + "[1]", ":3: expected a JSON object"),
        (FORMS["JSON tokens"] + '{"tokens": ["a"]}', ':3: this line has no key "ner_tags"'),
        (json_lines({"tokens": ["a", "b"], "tags": ["O"]}), ':1: key "tokens" has 2 items, but'),
        (json_lines({"tokens": [], "tags": ["O"]}, {"tokens": ["a"], "tags": ["O"]}), "0 items"),
        (FORMS["JSON tokens"].replace('"O"', "null", 1), ":1: .* must list strings"),
        (json_lines({"a": 1}), 'no key "text"; --word'),
        (json_lines({"text": "a"}), "cannot hold the labels too"),
        (json_lines({"text": "ab", "label": [[1, 3, "X"]]}), "within the text's 2 characters"),
        (json_lines({"text": "ab", "label": [["0", "2", "X"]]}), r"expected \[start, end"),
        (json_lines({"text": "ab", "label": [[0, 2]]}), "no label"),
        (
            json_lines({"text": "😀 ab c", "spans": [{"start": 3, "end": 5, "text": "ab"}]}),
            "these offsets hold 'b '",
        ),
        (FORMS["doccano"] + '{"text": "a"}', ':3: this line has no key "label"'),
        ("text,label\nit was good,pos\nit was bad,neg\n", ":2: .*has 3 items, but .* has 1"),
        ("sent_id,tag\n1,X\n1,Y\n", "no column holds words.*--word"),
        (FORMS["rows of lists"] + "[’a’],['O']\n", ":4: column 1 .* holds lists, but here"),
        ("tokens,tags\n['a' ... 'z'],['O' ... 'O']\n", ":2: .*must list strings"),
        (FORMS["word/TAG"] * 2 + "a/O b\n", ":7: expected word/TAG, found 'b'"),
        (FORMS["CoNLL-U Plus"] + "\n# global.columns = ID A:NE FORM\n", "the columns change"),
    ],
)
def test_a_refusal_names_the_cause(write, content, message):
    with pytest.raises(FileFormatError, match=message):
        read_tagged(write(content))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("".join(f"{'NV'[n % 2]}\tw{n}\n" for n in range(12)), "label of its own"),
        ("".join(f"{'NV'[n % 2]}\t{'abcdefg'[n % 7]}\n" for n in range(30)), "far more different"),
        ("doc\ta\tX\ndoc\tb\tY\n" * 6, "repeat the one before"),
        ("a\tX\n\nb\tY\n\n" * 3, "every sentence has one word"),
        ("a\tX\nb\tY\n" * 1001, "2,002 words on average.*--sentence"),
        ("mot\tnature\n" + "a\tX\nb\tY\n" * 20, "If its line is a header"),
        (lines("{n}\t{w}\t{l}\tme"), "for the entities give --label 3"),
        ("a\tX\tme\nb\tY\tme\n" * 6, "hardly change"),
        (json_lines({"tokens": ["a", "b"], "ner_tags": [0, 3]}), "--label-names"),
        ("a\tB-LOC\nb\tB-loc\n", "'B-LOC' and 'B-loc' count as two"),
        ("it was good\tpos\nit was bad\tneg\n", "most words hold spaces"),
        ("7,a,X\n7,b,X\n\n7,c,X\n8,d,X\n8,e,X\n9,f,X\n", "one sentence id: 1, the first on line 3"),
        ("#doc1\tnews\na\tX\n", "'#doc1' may be a comment"),
    ],
    ids=range(13),
)
def test_what_looks_wrong_gets_a_warning(write, content, message):
    with pytest.warns(DataWarning, match=message):
        read_tagged(write(content))


@pytest.mark.parametrize(
    ("record", "message", "words", "labels"),
    [
        ({"label": [[0, 4, "X"]]}, "cut words", "Oslo bound ship", "B-X O O"),
        ({"label": [[9, 14, "X"]]}, "trimmed", "Oslobound ship", "O B-X"),
        ({"label": [[9, 10, "X"]]}, "hold no word", "Oslobound ship", "O O"),
        ({"label": [[10, 14, "Y"], [0, 14, "X"]]}, "overlap", "Oslobound ship", "B-X I-X"),
        ({"label": [[0, 9, "A"], [0, 14, "X"]]}, "overlap", "Oslobound ship", "B-X I-X"),
        ({"label": [[0, 4, "X"], [4, 9, "Y"]]}, "cut words", "Oslo bound ship", "B-X B-Y O"),
        ({"label": [], "answer": "reject"}, "answer", "a", "O"),
    ],
)
def test_no_span_is_moved_or_lost_in_silence(write, record, message, words, labels):
    path = write(json_lines({"text": "a", "label": []}, {"text": "Oslobound ship"} | record))
    with pytest.warns(DataWarning, match=f"{message}.*: 1, the first on line 2"):
        found = read_tagged(path)
    assert (found[0][-1], found[1][-1]) == (words.split(), labels.split())


def test_more_columns_and_the_raw_text(write):
    file = TokenFile(write(FORMS["JSON tokens"]))
    assert file.tagged(None, file.column("pos")) == (WORDS, LABELS, WORDS)
    texts = [s.text for s in TokenFile(write("# text = Hi, you\nHi\tX\n\nno\tX\n"))]
    assert texts == ["Hi, you", None]
    assert [sentence.text for sentence in TokenFile(write(FORMS["doccano"]))] == TEXTS


@pytest.mark.parametrize(
    ("content", "label"),
    [
        (lines("{w} {l}"), "a b"),
        (lines("{w}\t{l}"), "a\tb"),
        (lines("{w},{l}"), "a\nb"),
        (lines("{w}\t{l}"), ""),
        (FORMS["word/TAG"], "a/b"),
        (FORMS["word/TAG"], "a b"),
        (FORMS["rows of text"], "a b"),
        ("just some words\nand more\n", "a\tb"),
    ],
)
def test_a_label_that_would_not_stay_one_cell_is_refused(write, content, label):
    file = TokenFile(write(content), known_labels={"O", label})
    sentence = next(sentence for sentence in file if sentence.rows)
    with pytest.raises(FileFormatError, match="would not stay one cell"):
        file.render(sentence, [label] * len(sentence.rows), file.layout.output_column(None, None))


def test_a_late_lines_own_spans_are_kept(write):
    path = write(
        json_lines(*[{"text": "a", "label": []}] * 300, {"text": "a", "label": [[0, 1, "X"]]})
    )
    file = TokenFile(path, known_labels={"O", "B-Y"})
    column = file.layout.output_column(None, None)
    first, *_, last = (json.loads(file.render(s, ["B-Y"], column)) for s in file)
    assert first == {"text": "a", "label": [[0, 1, "Y"]]}
    assert last == {"text": "a", "label": [[0, 1, "X"]], "predicted": [[0, 1, "Y"]]}


AWKWARD = [
    *"\"',;|/_#[]{}\\=-.1",
    "#a",
    "1-2",
    '"a"',
    "it's",
    "a/b",
    "Zoë",
    "北京",
    "😀",
    "O",
    "tag",
]


def random_sentences(seed):
    generator = random.Random(seed)
    vocabulary = [*AWKWARD, *(["the", "sea", "is", "calm", "Ana"] * 5)]
    sizes = [generator.randint(3, 9), *(generator.randint(1, 9) for _ in range(seed % 6))]
    words = [generator.choices(vocabulary, k=size) for size in sizes]

    def labels(size):
        found = []
        for _ in range(size):
            more = ["I-" + found[-1][2:]] if found and found[-1] != "O" else []
            found.append(generator.choice(["O", "O", "B-X", "B-Y_Z", *more]))
        return found

    return words, list(map(labels, sizes)), list(map(labels, sizes))


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_is_read_written_and_read_back(write, name):
    warnings.simplefilter("ignore", DataWarning)
    format, writer = WRITERS[name]
    for seed in range(60):
        words, labels, others = random_sentences(seed)
        path = write(writer(words, labels))
        assert read_tagged(path) == (words, labels), seed
        file, guesses = TokenFile(path, known_labels={"O", "B-X", "B-Y_Z"}), iter(others)
        assert file.layout.format == format
        texts = [file.render(s, next(guesses) if s.rows else [], file.column(None)) for s in file]
        assert read_tagged(write("".join(texts))) == (words, others), seed


@pytest.mark.parametrize("name", WRITERS)
def test_a_damaged_file_is_read_or_gives_our_error(write, name):
    warnings.simplefilter("ignore", DataWarning)
    generator = random.Random(0)
    for seed in range(60):
        content = WRITERS[name][1](*random_sentences(seed)[:2])
        for _ in range(generator.randint(1, 3)):
            at, inserted = generator.randrange(len(content)), generator.choice('\n\t ",[]{}\\0')
            content = content[:at] + inserted + content[at + generator.randint(0, 3) :]
        try:
            words, labels = read_tagged(write(content))
        except StructlearnError:
            continue
        assert list(map(len, words)) == list(map(len, labels))


def test_reading_does_not_import_torch(write):
    program = "import sys, structlearn.io as io; io.read_tagged(sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", program, write(FORMS["doccano"])]
    assert "torch" not in subprocess.check_output(command, text=True).split()
