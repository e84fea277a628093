"""NCCL's settings, as it reads them from the environment and from a site's files."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path

INTERFACE = "NCCL_SOCKET_IFNAME"
_SITE_FILE = "/etc/nccl.conf"


def settings(env: Mapping[str, str]) -> dict[str, str]:
    """Return what NCCL goes by: the variables, then the user's file, then the site's."""
    own = env.get("NCCL_CONF_FILE") or f"{env.get('HOME', '')}/.nccl.conf"
    found = {name: value for name, value in env.items() if name.startswith("NCCL_")}
    for file in (own, _SITE_FILE):
        with contextlib.suppress(OSError):
            for line in Path(file).read_text(errors="replace").splitlines():
                name, equals, value = line.partition("=")  # NCCL strips no spaces either
                if equals and name.startswith("NCCL_"):
                    found.setdefault(name, value)
    return found


def interface_env(env: Mapping[str, str], interface: str, named: bool) -> dict[str, str]:
    """Return the variable that puts NCCL on the interface, unless something else has chosen one.

    A variable would override NCCL's files, which only an interface that the job has `named` may do.
    """
    if INTERFACE in (env if named else settings(env)):
        return {}
    return {INTERFACE: f"={interface}"}  # without the sign, eth1 also matches eth10
