"""Showing staged Hub repositories to the Hub's own client, as a cache of links."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from nodestage.protocol.replies import StagedDataset
from nodestage.stores.hub_names import HubName

OFFLINE = "HF_HUB_OFFLINE"


def prepare(
    cache: Path, datasets: Mapping[str, StagedDataset], env: Mapping[str, str]
) -> dict[str, str]:
    """Lay the cache out, and return the variables that make the ranks use it."""
    variables = {}
    for staged in datasets.values():
        if staged.hub and (hub := HubName.of(staged.hub.url)):
            _link(cache, hub, staged.hub.commit, Path(staged.path))
            variables["HF_HUB_CACHE"] = str(cache)
            if hub.is_model and OFFLINE not in env:  # or the client would ask for a newer commit
                variables[OFFLINE] = "1"
    if variables:
        with contextlib.suppress(OSError):  # what the user has downloaded stays within reach
            for repository in _usual_cache(env).glob("*--*"):
                if not (cache / repository.name).exists():
                    (cache / repository.name).symlink_to(repository)
    return variables


def _link(cache: Path, hub: HubName, commit: str, data: Path) -> None:
    repository = cache / f"{hub.kind}/{hub.name}".replace("/", "--")
    folder = repository / "snapshots" / commit / hub.path
    folder.mkdir(parents=True, exist_ok=True)
    for name in os.listdir(data):
        if not os.path.lexists(folder / name):
            (folder / name).symlink_to(data / name)
    # A script that names no revision gets the job's, unless `main` itself is staged too.
    for revision in {hub.revision, "main"}:
        ref = repository / "refs" / revision
        if revision == hub.revision or not ref.exists():
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(commit)


def _usual_cache(env: Mapping[str, str]) -> Path:
    caches = env.get("XDG_CACHE_HOME") or f"{env.get('HOME', '')}/.cache"
    return Path(env.get("HF_HUB_CACHE") or f"{env.get('HF_HOME') or f'{caches}/huggingface'}/hub")
