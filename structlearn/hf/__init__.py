"""A chain on any Hugging Face encoder, for `Trainer`, `save_pretrained` and `from_pretrained`."""

from structlearn.hf.alignment import tokenize_and_align
from structlearn.hf.model import AutoModelForChainTagging, ChainTaggingOutput

__all__ = ["AutoModelForChainTagging", "ChainTaggingOutput", "tokenize_and_align"]
