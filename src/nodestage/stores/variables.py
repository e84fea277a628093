"""The environment variables by which the stores' own tools take endpoints and credentials."""

from __future__ import annotations

import os

_PREFIXES = ("AWS_", "AZURE_", "GOOGLE_", "GCSFS_", "FSSPEC_")
_NAMING_FILES = ("_FILE", "_CA_BUNDLE", "_APPLICATION_CREDENTIALS")
_ROLE = ("AWS_ROLE_", "AWS_WEB_IDENTITY_")
_NAMES = ("STORAGE_EMULATOR_HOST", "HF_TOKEN", "HF_ENDPOINT")
# This one forbids a look-up and grants nothing, so it holds even where credentials are kept back.
_NOT_A_CREDENTIAL = "AWS_EC2_METADATA_DISABLED"


def usable_here(forwarded: dict[str, str]) -> dict[str, str]:
    """Drop the variables that name a file which this node lacks, or a role not its own."""
    usable = {
        name: value
        for name, value in forwarded.items()
        if not name.endswith(_NAMING_FILES) or os.path.exists(os.path.expanduser(value))
    }
    if "AWS_WEB_IDENTITY_TOKEN_FILE" in os.environ or "AWS_WEB_IDENTITY_TOKEN_FILE" not in usable:
        return {name: value for name, value in usable.items() if not name.startswith(_ROLE)}
    return usable


def is_store_variable(name: str) -> bool:
    return (name.startswith(_PREFIXES) or name in _NAMES) and name != _NOT_A_CREDENTIAL
