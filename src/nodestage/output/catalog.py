"""Choosing among a job's commits: what to resume from, what to restore, and what to prune.

It does no IO. Each function gives the same answer from `related(commits)` as from all of them,
except `surplus`. Each commit record lists those ids, so a resume reads only a few records.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from nodestage.errors import NodestageError
from nodestage.output.layout import Kind, Layout, is_best, series_of
from nodestage.output.records import Rewind
from nodestage.protocol.checkpoints import Commit, Priority, Restore, Trust

# Names with a hash in them make a series each, so only the series last written are restored.
_MOST_NUMBERED_SERIES, _MOST_OTHER_SERIES = 4, 64
_DEFAULT_LAYOUT = Layout()
_LOG_TABLES = (".csv", ".jsonl")
_FALLBACKS = 3  # how many whole checkpoints of a series a resume knows of
_MOST_NAMED = 8  # in an error


def upgraded(commit: Commit) -> Commit:
    """Fill in what a record of format 1 lacks. It may be of a log, which is not resumed from."""
    places = [_DEFAULT_LAYOUT.place(file.path) for file in commit.files]
    own = [each for each in places if each.kind is Kind.CHECKPOINT]
    priority = max((each.priority for each in own), default=Priority.NEVER)
    if priority is Priority.EXTRA and not is_best(commit.name):  # it may well have been regular
        priority = Priority.REGULAR
    elif not all(each.kind is Kind.LOG or each.path.endswith(_LOG_TABLES) for each in places):
        priority = max(priority, Priority.TEXT)
    names = sorted({each.name for each in own}) or [commit.name]
    return replace(commit, names=names, priority=priority)


def holds(name: str, path: str) -> bool:
    return path == name or path.startswith(f"{name}/")


def _newest_first(commits: Iterable[Commit]) -> list[Commit]:
    return sorted(commits, key=lambda commit: commit.age_order, reverse=True)


def find(commits: Collection[Commit], wanted: str) -> Commit:
    """Return the one commit that a user means, by its id, its path or the last part of that."""
    name = wanted.rstrip("/")
    found = _newest_first(
        [c for c in commits if c.id == name]
        or [c for c in commits if name in (c.name, *c.names)]
        or [c for c in commits if any(each.endswith(f"/{name}") for each in c.names)]
    )
    if len(found) == 1:
        return found[0]
    if not commits:
        raise NodestageError(f"The job has no checkpoint {wanted!r}, nor any other.")
    newest = ", ".join(f"{c.label} ({c.id})" for c in _newest_first(found or commits)[:_MOST_NAMED])
    problem = f"{len(found)} checkpoints named" if found else "no checkpoint"
    raise NodestageError(
        f"The job has {problem} {wanted!r}. Give {'an id' if found else 'a name or an id'}; "
        f"`nodestage checkpoints JOB` lists them all. Newest first: {newest}."
    )


def after_rewinds(commits: Iterable[Commit], rewinds: Sequence[Rewind]) -> list[Commit]:
    """Leave out the commits that `--resume-from` abandoned, and let none outrank a chosen one.

    All other functions here take what this returns, so the abandoned are neither restored nor
    pruned, and outdate nothing.
    """
    return list(filter(None, (_after_rewinds(commit, rewinds) for commit in commits)))


def _after_rewinds(commit: Commit, rewinds: Sequence[Rewind]) -> Commit | None:
    reached = None  # the attempt that made the last chosen commit: later rewinds do not lead to it
    priority = Priority.REGULAR
    for rewind in reversed(rewinds):
        if reached is not None and rewind.attempt > reached:
            continue
        if commit.attempt >= rewind.attempt:
            break
        if commit.age_order > rewind.age_order:
            return None
        priority = min(priority, max(rewind.priority, Priority.TEXT))
        if commit.id == rewind.commit_id:
            trust = Trust.PROVISIONAL if commit.trust is Trust.REJECTED else commit.trust
            return replace(commit, trust=trust, priority=priority)
        commit = replace(commit, priority=min(commit.priority, priority))
        reached = rewind.age_order[0]
    return commit


def _resumable(commits: Collection[Commit]) -> list[Commit]:
    """Return those that may be resumed from. A text file may not where there is a checkpoint."""
    highest = max((commit.priority for commit in commits), default=Priority.NEVER)
    least = max(Priority.TEXT, min(highest, Priority.EXTRA))
    return [c for c in commits if c.priority >= least and c.trust is not Trust.REJECTED]


def resume_point(commits: Collection[Commit]) -> Commit | None:
    return max(_resumable(commits), key=lambda c: (c.priority, c.age_order), default=None)


def last_checkpoint(commits: Collection[Commit]) -> Commit | None:
    """Return the checkpoint that a completed job ended with, which may be an exported model."""
    return max(_resumable(commits), key=lambda commit: commit.age_order, default=None)


def restore_of(commit: Commit, commits: Collection[Commit]) -> Restore:
    """Add to a checkpoint the ones that it names, and the newest of each other series."""
    usable = _newest_first(c for c in commits if c.trust is not Trust.REJECTED)
    deleted_after = {name: c.age_order for c in reversed(usable) for name in c.deleted}
    needed, seen = set(commit.needs) - set(commit.names), set(map(series_of, commit.names))
    series_count: Counter[bool] = Counter()
    beside = []
    for other in usable:
        wanted = needed & set(other.names)
        new = [name for name in other.names if series_of(name) not in seen]
        for series in set(map(series_of, new)):
            series_count[numbered := "#" in series] += 1
            most = _MOST_NUMBERED_SERIES if numbered else _MOST_OTHER_SERIES
            if series_count[numbered] <= most:
                names = (name for name in new if series_of(name) == series)
                wanted |= {
                    n for n in names if deleted_after.get(n, other.age_order) <= other.age_order
                }
            seen.add(series)
        needed -= wanted
        if wanted:
            files = [f for f in other.files if any(holds(name, f.path) for name in wanted)]
            beside.append(replace(other, names=sorted(wanted), files=files))
    return Restore(commit, beside[::-1])


def plan_restore(commits: Collection[Commit]) -> Restore | None:
    commit = resume_point(commits)
    return restore_of(commit, commits) if commit else None


def _in_use(points: Iterable[Commit], commits: Collection[Commit]) -> set[str]:
    restores = [restore_of(point, commits) for point in points]
    return {commit.id for each in restores for commit in (each.commit, *each.beside)}


def _resume_points(commits: Collection[Commit], whole: int) -> list[Commit]:
    """Return the commits in the order in which they would be tried, down to so many whole ones."""
    points = []
    for commit in sorted(_resumable(commits), key=lambda c: (c.priority, c.age_order))[::-1]:
        if whole > 0:
            points.append(commit)
            whole -= commit.trust is Trust.WHOLE
    return points


def related(commits: Collection[Commit]) -> list[Commit]:
    """Return the commits that a resume, a fallback or the result may need."""
    points = _resume_points(commits, _FALLBACKS)
    points = points[:_FALLBACKS] + [c for c in points[_FALLBACKS:] if c.trust is Trust.WHOLE]
    rejected = _newest_first(c for c in commits if c.trust is Trust.REJECTED)[:1]
    ids = _in_use([*points, *rejected, *filter(None, [last_checkpoint(commits)])], commits)
    return [commit for commit in commits if commit.id in ids]


def surplus(commits: Collection[Commit], keep: int | None) -> list[Commit]:
    """Return those that `keep` newer whole ones outdate, and that no such one needs.

    A rejected commit is never among them, as that it is torn is only a guess.
    """
    if keep is None:
        return []
    newer: Counter[str] = Counter()
    outdated = []
    for commit in _newest_first(c for c in commits if c.trust is not Trust.REJECTED):
        series = set(map(series_of, commit.names))
        if all(newer[each] >= keep for each in series):
            outdated.append(commit)
        if commit.trust is Trust.WHOLE:
            newer.update(series)
    if not outdated:
        return []
    in_use = _in_use(_resume_points(commits, keep), commits)
    return [commit for commit in outdated if commit.id not in in_use]
