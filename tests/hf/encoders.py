"""Tiny encoders of two families with random weights, and sentences that they can learn."""

import random

import torch
import transformers as hf
from tokenizers.pre_tokenizers import ByteLevel

LABELS = ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "we", "saw", "new", "york", "ad", "##a"]
PHRASES = ["we O", "saw O", "\u200b O", "Ada B-PER", "New B-LOC,York I-LOC"]


def write_encoder(family, folder):
    if family == "distilbert":
        vocabulary = {piece: number for number, piece in enumerate(PIECES)}
        tokenizer = hf.BertTokenizer(vocabulary, do_lower_case=True)
        config = hf.DistilBertConfig(dim=32, hidden_dim=32, n_layers=1, n_heads=2)
    else:
        merges = [("Ġ", letter) for letter in "wsANY"]
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet())]
        pieces += map("".join, merges)
        tokenizer = hf.RobertaTokenizer({p: number for number, p in enumerate(pieces)}, merges)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        config = hf.RobertaConfig(num_hidden_layers=1, **sizes)
    config.vocab_size, config.max_position_embeddings = len(tokenizer), 66
    with torch.random.fork_rng():
        torch.manual_seed(0)
        hf.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def corpus(count, seed=0, phrases=(1, 6)):
    chance, sentences, tags = random.Random(seed), [], []
    for _ in range(count):
        tokens = ",".join(chance.choices(PHRASES, k=chance.randint(*phrases))).split(",")
        sentences.append([token.split(" ")[0] for token in tokens])
        tags.append([token.split(" ")[1] for token in tokens])
    return sentences, tags
