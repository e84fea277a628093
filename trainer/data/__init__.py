"""From a dataset as it was downloaded to an index of samples. Nothing here imports torch."""
