"""The environment variables by which the stores' own tools take endpoints and credentials."""

from __future__ import annotations

_PREFIXES = ("AWS_", "AZURE_", "GOOGLE_", "GCSFS_", "FSSPEC_")
_NAMES = ("STORAGE_EMULATOR_HOST", "HF_TOKEN")
# This one forbids a look-up and grants nothing, so it holds even where credentials are kept back.
_NOT_A_CREDENTIAL = "AWS_EC2_METADATA_DISABLED"


def is_store_variable(name: str) -> bool:
    return (name.startswith(_PREFIXES) or name in _NAMES) and name != _NOT_A_CREDENTIAL
