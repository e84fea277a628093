"""The limits on what the trainer reads from a dataset. docs/limits.md lists them."""

LABEL_FILE_BYTES = 2 << 30
LINE_BYTES = 1 << 20
ROWS = 100_000_000  # of one label file, or one Parquet file
SIDECAR_BYTES = 16 << 20
CLASSES = 10_000_000
TAR_DEPTH = 4
# All that is decompressed may be this many times what was read for it, plus the allowance.
# Encoded images hardly compress, while zeros compress a thousandfold.
EXPANSION = 250
EXPANSION_ALLOWANCE_BYTES = 64 << 20
