"""Fine-tune a Hugging Face encoder on entities, with a softmax, CRF or hinge head.

    python examples/transformer_tagger.py wnut17train.conll emerging.test.annotated --head crf

The files hold a word and its BIO label on each line. Needs `transformers` and `accelerate`.
"""

import argparse
import tempfile

import torch
import transformers as hf

import structlearn as sl
from structlearn.hf import AutoModelForChainTagging, tokenize_and_align


def draw(model, tokenizer, labels, path):
    """The probability of each label, for each word of one sentence."""
    words = ["Ana", "Lima", "left", "New", "York", "to", "join", "Manchester", "United"]
    batch = tokenize_and_align(tokenizer, [words], return_tensors="pt").to(model.device)
    firsts = batch.pop("chain_mask").bool()
    logits = model(**batch).logits
    chances = (
        model.chain(logits, firsts).marginals() if hasattr(model, "chain") else logits.softmax(2)
    )
    sl.plot.marginals(chances[firsts], words, labels).figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--head", choices=["softmax", "crf", "hinge"], default="crf")
    parser.add_argument("--encoder", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--epochs", type=float, default=2)
    parser.add_argument("--frozen-layers", type=int, default=0, help="with the embeddings")
    parser.add_argument("--bf16", action="store_true", help="train under autocast")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--output", help="a folder to keep the model in")
    parser.add_argument("--picture", help="where to draw one sentence's probabilities")
    args = parser.parse_args(argv)

    hf.set_seed(args.seed)
    train, test = sl.io.read_tagged(args.train), sl.io.read_tagged(args.test)
    tags = train[1] + test[1]
    labels = sorted(set().union(*tags, *map(sl.labels.repair, tags)))
    tokenizer = hf.AutoTokenizer.from_pretrained(args.encoder, add_prefix_space=True)
    if args.head == "softmax":
        auto, options = hf.AutoModelForTokenClassification, {"id2label": dict(enumerate(labels))}
    else:
        auto, options = AutoModelForChainTagging, {"labels": labels, "loss": args.head}
    model = auto.from_pretrained(args.encoder, **options)

    def examples(sentences, tags):
        batch = tokenize_and_align(tokenizer, sentences, tags, labels)
        return [{key: batch[key][row] for key in batch} for row in range(len(sentences))]

    if args.frozen_layers:
        layers = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))
        for module in [model.base_model.embeddings, *layers[: args.frozen_layers]]:
            module.requires_grad_(False)
    encoder = list(model.base_model.parameters())
    head = [p for p in model.parameters() if all(p is not q for q in encoder)]
    groups = [{"params": encoder, "lr": 1e-4}, {"params": head, "lr": 1e-3}]  # the head is new
    with tempfile.TemporaryDirectory() as scratch:
        settings = hf.TrainingArguments(
            args.output or scratch,
            num_train_epochs=args.epochs,
            per_device_train_batch_size=16,
            train_sampling_strategy="group_by_length",
            warmup_steps=0.1,
            bf16=args.bf16,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            seed=args.seed,
        )
        collate = hf.DataCollatorForTokenClassification(tokenizer)
        optimizers = torch.optim.AdamW(groups, fused=True), None
        trainer = hf.Trainer(model, settings, collate, examples(*train), optimizers=optimizers)
        trainer.train()
        trainer.save_model()
        settings.train_sampling_strategy = "sequential"
        reloaded = auto.from_pretrained(settings.output_dir)
        best, truth, _ = hf.Trainer(reloaded, settings, collate).predict(examples(*test))

    best = best.argmax(2) if args.head == "softmax" else best
    found = [[labels[k] for k in row[own != -100]] for row, own in zip(best, truth, strict=True)]
    scores = sl.metrics.entity_report(test[1], found).overall
    print(
        f"{args.head}: entity F1 {scores.f1:.1%}, P {scores.precision:.1%}, R {scores.recall:.1%}"
    )
    if args.picture:
        draw(reloaded, tokenizer, labels, args.picture)
    return model, found, scores


if __name__ == "__main__":
    main()
