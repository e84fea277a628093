"""The examples for training frameworks, run with the real ones."""
