"""Fine-tune a Hugging Face encoder on entities, with a softmax, CRF or hinge head.

    python examples/transformer_tagger.py wnut17train.conll emerging.test.annotated --head crf

The files hold a word and its BIO label on each line. Needs `transformers` and `accelerate`.
"""

import argparse
import tempfile

import torch
from torch import nn
from transformers import (
    AutoTokenizer,
    DistilBertModel,
    DistilBertPreTrainedModel,
    Trainer,
    TrainingArguments,
    set_seed,
)

import structlearn as sl
from structlearn.io import read_tagged

LOSSES = {"crf": sl.crf_loss, "hinge": sl.hinge_loss}


class EntityTagger(DistilBertPreTrainedModel):
    """`config.head` is "softmax", which has no chain, or a key of `LOSSES`."""

    def __init__(self, config):
        super().__init__(config)
        self.distilbert = DistilBertModel(config)
        self.dropout = nn.Dropout(config.dropout)
        self.classifier = nn.Linear(config.dim, config.num_labels)
        names = [config.id2label[index] for index in range(config.num_labels)]
        self.chain = None if config.head == "softmax" else sl.nn.ChainLayer.from_labels(names)
        self.post_init()

    def forward(self, input_ids, attention_mask, first_pieces, labels=None):
        """The loss if `labels` are given, and else the labels, with -100 off the first pieces."""
        hidden = self.distilbert(input_ids, attention_mask=attention_mask).last_hidden_state
        emissions = self.classifier(self.dropout(hidden))
        if self.chain is None:
            if labels is None:
                return {"paths": emissions.argmax(2).where(first_pieces, -100)}
            total = nn.functional.cross_entropy(emissions.mT, labels, reduction="sum")
            return {"loss": total / len(labels)}
        chain = self.chain(emissions, mask=first_pieces)
        if labels is None:
            return {"paths": chain.argmax()}
        return {"loss": LOSSES[self.config.head](chain, labels)}


def load_encoder(name, names, head):
    """A tagger from a base checkpoint, which holds neither the classifier nor the chain."""
    config = EntityTagger.config_class.from_pretrained(name)
    config.id2label = dict(enumerate(names))
    config.label2id = {label: index for index, label in enumerate(names)}
    config.head = head
    return EntityTagger.from_pretrained(name, config=config)


def encode(tokenizer, words, labels=None):
    # A word of control characters alone would get no piece, and so no label.
    words = [word if tokenizer.tokenize(word) else tokenizer.unk_token for word in words]
    pieces = tokenizer(words, is_split_into_words=True)
    first_pieces = sl.nn.first_piece_mask(pieces.word_ids())
    example = {
        "input_ids": torch.tensor(pieces["input_ids"]),
        "attention_mask": torch.tensor(pieces["attention_mask"]),
        "first_pieces": first_pieces,
    }
    if labels is not None:
        example["labels"] = torch.full(first_pieces.shape, -100)
        example["labels"][first_pieces] = torch.tensor(labels)
    return example


def collate(examples):
    return {
        key: nn.utils.rnn.pad_sequence(
            [example[key] for example in examples],
            batch_first=True,
            padding_value=-100 if key == "labels" else 0,
        )
        for key in examples[0]
    }


def train(model, examples, arguments, folder):
    encoder = model.distilbert
    if arguments.frozen_layers:
        for module in [encoder.embeddings, *encoder.transformer.layer[: arguments.frozen_layers]]:
            module.requires_grad_(False)
    # The new layers start from nothing, and need larger steps than the encoder.
    new = [p for name, p in model.named_parameters() if not name.startswith("distilbert.")]
    old = [p for p in encoder.parameters() if p.requires_grad]
    groups = [{"params": old, "lr": 1e-4}, {"params": new, "lr": 1e-3}]
    settings = TrainingArguments(
        folder,
        num_train_epochs=arguments.epochs,
        per_device_train_batch_size=16,
        train_sampling_strategy="group_by_length",
        warmup_steps=0.1,
        bf16=arguments.bf16,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        seed=arguments.seed,
    )
    optimizers = (torch.optim.AdamW(groups, fused=True), None)
    Trainer(model, settings, collate, examples, optimizers=optimizers).train()


@torch.no_grad()
def predict(model, examples):
    """The label names of each example's words."""
    model.eval()
    found = [None] * len(examples)
    by_length = sorted(range(len(examples)), key=lambda i: len(examples[i]["input_ids"]))
    for begin in range(0, len(examples), 32):
        chosen = by_length[begin : begin + 32]
        batch = {k: v.to(model.device) for k, v in collate([examples[i] for i in chosen]).items()}
        for index, path in zip(chosen, model(**batch)["paths"].tolist(), strict=True):
            found[index] = [model.config.id2label[label] for label in path if label != -100]
    return found


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--head", choices=["softmax", *LOSSES], default="crf")
    parser.add_argument("--encoder", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--epochs", type=float, default=2)
    parser.add_argument("--frozen-layers", type=int, default=0, help="with the embeddings")
    parser.add_argument("--bf16", action="store_true", help="train under autocast")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--output", help="a folder to keep the model in")
    arguments = parser.parse_args(argv)

    set_seed(arguments.seed)
    sentences, labels = read_tagged(arguments.train)
    names = sorted(set().union(*labels))
    tokenizer = AutoTokenizer.from_pretrained(arguments.encoder)
    examples = [
        encode(tokenizer, words, [names.index(label) for label in row])
        for words, row in zip(sentences, labels, strict=True)
    ]
    model = load_encoder(arguments.encoder, names, arguments.head)
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.output or scratch
        train(model, examples, arguments, scratch)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        reloaded = EntityTagger.from_pretrained(folder).to(model.device)
        sentences, truth = read_tagged(arguments.test)
        found = predict(reloaded, [encode(tokenizer, words) for words in sentences])
    scores = sl.metrics.entity_report(truth, found).overall
    print(
        f"{arguments.head}: entity F1 {scores.f1:.1%}, "
        f"precision {scores.precision:.1%}, recall {scores.recall:.1%}"
    )
    return model, found, scores


if __name__ == "__main__":
    main()
