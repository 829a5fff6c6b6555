"""`Tagger`, with its features, labels and files."""
