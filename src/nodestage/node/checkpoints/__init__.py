"""Finding, uploading, committing and restoring checkpoints."""
