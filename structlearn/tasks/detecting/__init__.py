"""The detector: any number of objects of several classes in an image."""
