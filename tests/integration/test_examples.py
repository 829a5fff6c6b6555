"""The examples, run small, and what Hugging Face's loaders do to a layer."""

import random
from math import log

import pytest
import torch
from transformers import BertTokenizer, DistilBertConfig, DistilBertForMaskedLM

import structlearn as sl
from examples import cnn_localizer, transformer_tagger

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "we", "saw", "new", "york", "ad", "##a"]
PHRASES = ["we O", "saw O", "\u200b O", "Ada B-PER", "New B-LOC\nYork I-LOC"]


@pytest.mark.parametrize("loss", cnn_localizer.LOSSES)
def test_the_cnn_learns_from_pixel_boxes(loss):
    before, after = cnn_localizer.main(["--loss", loss, "--steps", "50"])
    assert before < 0.3
    assert after > 0.6


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A tiny base checkpoint, and a file of entities beside it."""
    folder = tmp_path_factory.mktemp("encoder")
    torch.manual_seed(0)
    config = DistilBertConfig(vocab_size=len(PIECES), dim=32, hidden_dim=32, n_layers=1, n_heads=2)
    DistilBertForMaskedLM(config).save_pretrained(folder)
    BertTokenizer({piece: index for index, piece in enumerate(PIECES)}).save_pretrained(folder)
    chance = random.Random(0)
    sentences = ["\n".join(chance.choices(PHRASES, k=chance.randint(1, 6))) for _ in range(160)]
    (folder / "entities.txt").write_text("\n\n".join(sentences), encoding="utf-8")
    return folder


@pytest.mark.parametrize("head", ["softmax", "crf", "hinge"])
def test_the_tagger_learns_and_predicts_the_same_after_saving(encoder, head):
    file = str(encoder / "entities.txt")
    options = ["--head", head, "--encoder", str(encoder), "--epochs", "10"]
    model, after_reloading, scores = transformer_tagger.main([file, file, *options])
    assert scores.f1 > 0.9
    tokenizer = BertTokenizer.from_pretrained(encoder)
    examples = [transformer_tagger.encode(tokenizer, words) for words in sl.io.read_tagged(file)[0]]
    assert transformer_tagger.predict(model, examples) == after_reloading


def test_loading_initialises_a_new_layer_and_keeps_a_saved_one(encoder, tmp_path):
    torch.use_deterministic_algorithms(True)  # uninitialised memory then holds NaN
    try:
        model = transformer_tagger.load_encoder(encoder, ["O", "B-X", "I-X"], "crf")
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(type(p) is torch.nn.Parameter and not p.any() for p in model.chain.parameters())
    assert model.chain(torch.zeros(1, 3, 3)).log_partition().item() == pytest.approx(log(13))

    for parameter in model.chain.parameters():
        torch.nn.init.normal_(parameter)
    model.save_pretrained(tmp_path)
    for dtype in (torch.float32, torch.bfloat16):
        loaded = transformer_tagger.EntityTagger.from_pretrained(tmp_path, dtype=dtype).chain
        torch.testing.assert_close(loaded.state_dict(), model.chain.to(dtype).state_dict())
        assert loaded(torch.zeros(1, 3, 3)).topk(27)[1].isfinite().sum() == 13
