"""Label schemes, the constraints that they imply, and the metrics of labels and entities."""
