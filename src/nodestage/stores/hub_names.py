"""Reading `hf://` URLs, and finding the user's token for the Hugging Face Hub."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

_URL = re.compile(
    r"hf://(?!buckets/)(?:(?P<kind>models|datasets|spaces)/)?(?P<name>[\w.-]+(?:/[\w.-]+)?)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[\w.-]+|[^/]+))?(?:/+(?P<path>.*?))?/*",
    re.DOTALL,
)


@dataclass(frozen=True)
class HubName:
    kind: str  # models, datasets or spaces
    name: str  # ORG/NAME
    revision: str
    path: str  # within the repository

    @classmethod
    def of(cls, url: str) -> HubName | None:
        if not (found := _URL.fullmatch(url)):
            return None
        revision = unquote(found["revision"] or "main")
        return cls(found["kind"] or "models", found["name"], revision, found["path"] or "")

    @property
    def is_model(self) -> bool:
        return self.kind == "models"


def saved_token() -> str | None:
    """Return the token that the Hub's own client would use here."""
    variable = os.environ.get
    home = variable("HF_HOME") or f"{variable('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    if token := variable("HF_TOKEN", "").strip():
        return token
    with contextlib.suppress(OSError):
        return (
            Path(os.path.expanduser(variable("HF_TOKEN_PATH") or f"{home}/token"))
            .read_text()
            .strip()
        )
    return None
