"""What an attempt ran with. Its claim and its result record it, for later runs to compare."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from nodestage.protocol.codec import Json

_MOST_NAMED = 5


@dataclass(frozen=True)
class CodeVersion:
    digest: str  # of the files' paths and contents
    files: dict[str, str] = field(default_factory=dict)  # each one's digest, unless they are many
    commit: str | None = None  # ends in `-dirty` if tracked files had changes

    @property
    def label(self) -> str:
        commit, _, dirty = (self.commit or "").partition("-")
        return self.digest[:8] + f", git {commit[:10]}" * bool(commit) + " with edits" * bool(dirty)


@dataclass(frozen=True)
class Setup:
    """The parts of a job that may change while its checkpoints stay usable."""

    nodes: dict[str, int]  # as the job asks for them, with their ranks
    code: CodeVersion | None = None
    params: dict[str, str] = field(default_factory=dict)
    settings: Json = field(default_factory=dict)  # of the built-in trainer
    env: dict[str, str] = field(default_factory=dict)  # digests of the values that are no secret
    requirements: list[str] = field(default_factory=list)

    @property
    def layout(self) -> str:
        if len(self.nodes) > _MOST_NAMED:
            return f"{sum(self.nodes.values())} ranks on {len(self.nodes)} nodes"
        return ",".join(f"{name}:{ranks}" for name, ranks in self.nodes.items())


def differences(before: Setup, now: Setup) -> list[str]:
    """Describe each part that has changed, such as `params.lr (0.1, now 0.3)`."""
    return list(_differences(before, now))


def _differences(before: Setup, now: Setup) -> Iterator[str]:
    old, new = before.code or CodeVersion(""), now.code or CodeVersion("")
    if old.digest != new.digest:
        files = _changed(old.files, new.files) if old.files and new.files else []
        yield f"code ({_some(files)})" if files else "code"
    for name in _changed(before.params, now.params):
        was, is_ = (each.params.get(name, "unset") or '""' for each in (before, now))
        yield f"params.{name} ({was}, now {is_})"
    for key in _changed(before.settings, now.settings):
        if key in before.settings and key in now.settings:  # a release may add or drop one
            yield f"{key} ({before.settings[key]}, now {now.settings[key]})"
    if names := _changed(before.env, now.env):
        yield f"env ({_some(names)})"
    if before.requirements != now.requirements:
        was, is_ = (_some(each.requirements) or "none" for each in (before, now))
        yield f"requirements ({was}, now {is_})"
    if before.nodes != now.nodes:
        yield f"nodes ({before.layout}, now {now.layout})"


def _changed(before: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    return sorted(key for key in {*before, *now} if before.get(key) != now.get(key))


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
