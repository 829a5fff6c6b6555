"""`Localizer`, with its two models, features and files."""
