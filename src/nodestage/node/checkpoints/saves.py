"""The coordinator's picture of `{checkpoints}` on all nodes: which save each write belongs to.

A save is what a script writes for one checkpoint, on any node and over any length of time. It ends
where the next begins: with a new name in its series, or when one of its files is written anew.
"""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from nodestage.node.checkpoints.shapes import shape_of, slot_of
from nodestage.output.layout import (
    Kind,
    Layout,
    Place,
    is_shard,
    is_unfinished,
    series_of,
    steps_of,
)
from nodestage.protocol.checkpoints import (
    Commit,
    FileChange,
    Pointer,
    Priority,
    Shape,
    Stamp,
    Trust,
)
from nodestage.system.deadline import Clock

RESTORED = ""  # in the place of a node: every node has the file, as it came from `output`
_MOST_OVERTAKEN = 64
_RECENT_SAVES = 4  # of a series, that a later one's beginning may confirm


@dataclass(eq=False)
class Copy:
    """One node's copy of a checkpoint's file."""

    save: Save
    local: str  # its path, which differs from the checkpoint's while a folder has a temporary name
    stamp: Stamp | None
    is_open: bool = False


@dataclass(eq=False)
class Group:
    """The files and folders that are saved together. Saves in place share a group."""

    place: Place  # of its first file
    files: dict[str, dict[str, dict[str, Copy]]] = field(default_factory=dict)  # name, path, node
    newest: Save | None = None
    overtaken: list[Save] = field(default_factory=list)  # those that a late rank has yet to write

    @property
    def last(self) -> Save:
        assert self.newest
        return self.newest


@dataclass(eq=False)
class Save:
    number: int
    group: Group
    written_ns: int  # rises with `number`, whatever the nodes' clocks say
    mtime_ns: int  # of its first file
    began_at: float
    signalled: bool  # it began after SIGTERM
    pointers: dict[str, Pointer]
    changed_at: float = 0.0
    version: int = 0  # rises with each write
    sizes: dict[tuple[str, str], int] = field(default_factory=dict)  # by node and path
    seen: set[tuple[str, str]] = field(default_factory=set)  # the same, deleted ones too
    writers: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    in_written_order: list[str] = field(default_factory=list)  # the same names
    priority: Priority = Priority.NEVER
    named_by: set[str] = field(default_factory=set)  # pointers
    is_gone: bool = False  # the script has deleted or overwritten some of it
    is_restored: bool = False
    shape: Shape = field(default_factory=lambda: Shape({}, 0))
    trust: Trust | None = None  # None until it is found fit to commit
    commit: Commit | None = None

    @property
    def series(self) -> set[str]:
        return set(map(series_of, self.names))

    @property
    def label(self) -> str:
        return min(self.names)

    def copies(self) -> Iterator[tuple[str, str, Copy]]:
        """Yield the path, node and copy of each file that it now holds, written by it or not."""
        for name in sorted(self.names):
            for path, copies in self.group.files.get(name, {}).items():
                newest = max(copy.save.number for copy in copies.values())
                yield from ((path, n, c) for n, c in copies.items() if c.save.number == newest)

    def precedes(self, other: Save) -> bool:
        """Return whether every node that has some of this wrote to the other save afterwards.

        It goes by each node's own clock. `number` is only the order in which saves were heard of.
        """
        own, later = self._last_writes(), other._last_writes()
        return bool(own) and all(later.get(node, 0) > at_ns for node, at_ns in own.items())

    def _last_writes(self) -> dict[str, int]:
        last: dict[str, int] = {}
        for _, node, copy in self.copies():
            if copy.stamp:
                last[node] = max(last.get(node, 0), copy.stamp[1])
        return last


class SaveTable:
    """Takes the nodes' changes, and collects in `touched` the saves that they bear on."""

    def __init__(
        self,
        layout: Layout,
        settle_s: float,
        ranks: int,
        lacks_a_rank: Callable[[Save], bool],
        clock: Clock,
    ) -> None:
        self.touched: set[Save] = set()
        self.groups: dict[str, Group] = {}  # by name
        self.deleted: set[str] = set()  # names
        self.newly_deleted: set[str] = set()
        self._thinned: set[Save] = set()  # those that the scan being heard has deleted from
        self.recent: dict[str, deque[Save]] = defaultdict(lambda: deque(maxlen=_RECENT_SAVES))
        self.newest: Save | None = None  # of the highest priority
        self._layout = layout
        self._settle_s = settle_s
        self._ranks = ranks
        self._lacks_a_rank = lacks_a_rank
        self._clock = clock
        self._by_key: dict[str, Group] = {}
        self._by_word: dict[str, str] = {}  # names, by their last part and by their step
        self._reached: dict[tuple[str, str], int] = {}  # the last save, by series and node
        self._pointers: dict[str, Pointer] = {}
        self._unresolved: dict[str, Pointer] = {}  # those that name no checkpoint yet
        self._count = 0
        self._written_ns = 0

    def add_restored(self, commit: Commit) -> list[Save]:
        """Enter the files of a checkpoint that the attempt starts with."""
        saves: dict[Group, Save] = {}
        for file in commit.files:
            if (place := self._layout.place(file.path)).kind is Kind.CHECKPOINT:
                group = self.groups.get(place.name) or self._by_key.get(place.group)
                if not group or (
                    place.steps and group not in saves and place.name not in self.groups
                ):
                    group = self._by_key[place.group] = Group(place)
                if group not in saves:
                    saves[group] = self._begin(group, 0, signalled=False)
                self._enter(saves[group], place, RESTORED, Copy(saves[group], file.path, None))
                saves[group].sizes[RESTORED, file.path] = file.size
        for save in saves.values():
            save.is_restored, save.trust, save.priority = True, commit.trust, commit.priority
            save.shape, save.pointers = shape_of(save.sizes, {}, None), dict(commit.pointers)
            if save.names == set(commit.names):  # not so if another layout's rules made it
                save.commit, save.shape = commit, commit.shape or save.shape
        self.touched.clear()
        return list(saves.values())

    def inherit(self, commit: Commit) -> None:
        """Go on from the pointers and the deletions of the checkpoint that is resumed from."""
        self._pointers = dict(commit.pointers)
        self.deleted = set(commit.deleted) - self.groups.keys()

    def is_deleted(self, name: str) -> bool:
        """Return whether the script has deleted this, and has no newer one in its place."""
        recent = self.recent.get(series_of(name))
        return name in self.deleted and (not recent or name in recent[-1].names)

    def is_named(self, path: str) -> bool:
        return self._layout.place(path).is_named

    def name_for(self, word: str) -> str | None:
        return self._by_word.get(word)

    def named_in(self, pointer: Pointer) -> str | None:
        text = pointer.text.strip()
        words = [text.lstrip("0") or "0"] if text.isdigit() else re.split(r"[\s/\"',]+", text)
        names = [self._by_word.get(word) for word in words if len(words) == 1 or not word.isdigit()]
        # In a path, the last part that names a checkpoint is the one that is meant.
        return next(filter(None, reversed(names) if pointer.is_link else names), None)

    def moved_on(self, save: Save) -> bool:
        """Return whether every node that wrote it has begun a later save of its series."""
        if save.is_restored:
            return any(self.recent[series][-1] is not save for series in save.series)
        return all(
            any(self._reached.get((series, node), 0) > save.number for series in save.series)
            for node in save.writers
        )

    def later_saves(self, save: Save) -> int:
        return max(sum(s.number > save.number for s in self.recent[each]) for each in save.series)

    def hear(self, node: str, change: FileChange, place: Place, *, signalled: bool) -> None:
        pointer = change.pointer
        if change.stamp is None:
            self._pointers.pop(change.path, None)
            self._unresolved.pop(change.path, None)
            self._delete(node, change.path, place)
        elif not (pointer and pointer.is_link):
            self._write(node, change, place, signalled)
        if pointer and place.is_named and place.name != place.path:
            if pointer.is_link and (group := self.groups.get(place.name)):
                self.attach(change.path, pointer, group.last)
        elif pointer:
            self._unresolved[change.path] = pointer
            if pointer.is_link:
                self._pointers[change.path] = pointer

    def end_of_scan(self, node: str) -> None:
        """Draw what follows from a whole scan, in which the order of the changes is not known."""
        for name in self.newly_deleted:
            if not any(node in c or RESTORED in c for c in self.groups[name].files[name].values()):
                self.deleted.add(name)
        self.newly_deleted &= self.deleted
        for save in self._thinned:
            has_more = any(each == node for each, _ in save.sizes)
            save.is_gone |= not has_more or save.trust is not None or bool(self.later_saves(save))
        self._thinned.clear()
        for path, pointer in list(self._unresolved.items()):
            if (named := self.named_in(pointer)) and named != path:
                del self._unresolved[path]
                self._point(path, pointer, self.groups[named].last)

    def attach(self, path: str, pointer: Pointer, save: Save) -> None:
        if save.pointers.get(path) != pointer:
            save.pointers[path] = pointer
            self.touched.add(save)

    def attach_to_all_later(self, path: str, pointer: Pointer) -> None:
        self._pointers[path] = pointer
        if self.newest:
            self.attach(path, pointer, self.newest)

    def attach_all_to_newest(self) -> None:
        for path, pointer in list(self._pointers.items()):
            self.attach_to_all_later(path, pointer)

    def _point(self, path: str, pointer: Pointer, named: Save) -> None:
        """Give a pointer to the save that it names and to newer ones, but never to older ones."""
        if own := self.groups.get(path):
            own.last.is_gone = True  # a pointer is no checkpoint
        self._pointers[path] = pointer
        named.named_by.add(path.rpartition("/")[2])
        self.touched.add(named)
        later = (s for each in named.series for s in self.recent[each] if s.number > named.number)
        for save in (named, *later):
            self.attach(path, pointer, save)
        if self.newest and not self.newest.series & named.series:
            self.attach(path, pointer, self.newest)

    def _write(self, node: str, change: FileChange, place: Place, signalled: bool) -> None:
        assert change.stamp
        group = self._group_for(place)
        known = group.files.get(place.name, {}).get(place.path, {}).get(node)
        if known and known.stamp == change.stamp:  # it was closed, or its folder renamed
            known.local, known.is_open, save = change.path, change.is_open, known.save
        else:
            found = self._save_for(group, node, place, change.anew)
            if not found and group.newest and group.place.group == "":
                group = self._apart_if_alone(group, place)
            save = found or self._begin(group, change.stamp[1], signalled=signalled)
            self._enter(save, place, node, Copy(save, change.path, change.stamp, change.is_open))
            save.sizes[node, place.path] = change.stamp[0]
            save.version += 1
            if not save.is_gone:
                self.deleted.discard(place.name)
        save.changed_at = self._clock()
        self.touched.add(save)

    def _apart_if_alone(self, group: Group, place: Place) -> Group:
        """Give a loose name its own group once it is rewritten twice with no other between.

        Or a file that is rewritten at every step would keep the others from ever being still.
        """
        last, name = group.last, place.name
        others = [c for each, files in group.files.items() if each != name for c in files.values()]
        saves = [copy.save for copies in others for copy in copies.values()]
        if last.names != {name} or last.is_restored or not saves or is_shard(name):
            return group
        own = self.groups[name] = last.group = Group(place, {name: group.files[name]}, last)
        group.files[name], group.newest = {}, max(saves, key=lambda each: each.number)
        return own

    def _group_for(self, place: Place) -> Group:
        """Return a name's group. A new name joins a recent one that has the same step."""
        if group := self.groups.get(place.name):
            return group
        if (group := self._by_key.get(place.group)) and place.steps:
            last = group.last
            is_old = self.later_saves(last) and series_of(place.name) not in last.series
            group = None if last.is_restored or is_old else group
        self._by_key[place.group] = group = group or Group(place)
        return group

    def _save_for(self, group: Group, node: str, place: Place, anew: bool) -> Save | None:
        """Return the save that a write belongs to, or None if it begins one."""
        if not group.newest:
            return None
        last, key = group.last, (node, place.path)
        copies = group.files.get(place.name, {}).get(place.path, {})
        if not anew and node in copies and key in copies[node].save.seen:
            return copies[node].save
        if key in last.seen:
            return None
        if last.is_restored:
            adds = place.steps and not copies and not self._is_next_in_folder(last, place)
            return last if adds and not last.is_gone else None
        # A rank that is a whole save behind the others must not pass for one that is level.
        group.overtaken = [save for save in group.overtaken if self._lacks_a_rank(save)]
        if owed := next((save for save in group.overtaken if key not in save.seen), None):
            return owed
        if node not in last.writers:
            return last
        is_over = last.is_gone or (bool(copies) and last.trust is Trust.WHOLE)
        return None if is_over or self._is_next_in_folder(last, place) else last

    def _is_next_in_folder(self, last: Save, place: Place) -> bool:
        """Return whether this looks like `run/model-20.pt`, a while after `run/model-10.pt`."""
        if place.is_named or place.name == place.path or is_shard(place.path):
            return False
        settled = last.is_restored or self._clock() - last.changed_at >= self._settle_s
        steps = steps_of(place.path.rpartition("/")[2])
        is_numbered = self._ranks == 1 or any(float(step) >= self._ranks for step in steps)
        return settled and bool(steps) and is_numbered and slot_of(place.path) in last.shape.slots

    def _begin(self, group: Group, mtime_ns: int, *, signalled: bool) -> Save:
        self._count += 1
        self._written_ns = max(self._written_ns + 1, mtime_ns)
        now, pointers = self._clock(), dict(self._pointers)
        save = Save(self._count, group, self._written_ns, mtime_ns, now, signalled, pointers, now)
        if before := group.newest:
            before.is_gone |= group.place.is_named or len(group.files) == 1
            if not before.is_restored and len(group.overtaken) < _MOST_OVERTAKEN:
                group.overtaken.append(before)
        group.newest = save
        return save

    def _enter(self, save: Save, place: Place, node: str, copy: Copy) -> None:
        name, series = place.name, series_of(place.name)
        copies = save.group.files.setdefault(name, {}).setdefault(place.path, {})
        for other in copies.values():
            other.save.is_gone |= other.save.number < save.number
        copies[node] = copy
        save.seen.add((node, place.path))
        save.writers.add(node)
        save.priority = max(save.priority, place.priority)
        if name not in save.names:
            save.names.add(name)
            save.in_written_order.append(name)
            self.groups[name] = save.group
            if place.priority is not Priority.TEXT:
                self._by_word[name.rpartition("/")[2]] = name
            if len(place.steps) == 1 and place.priority is Priority.REGULAR:
                self._by_word[place.steps[0]] = name
        recent = self.recent[series]
        if not recent or recent[-1].number < save.number:
            recent.append(save)
        if self._reached.get((series, node), 0) < save.number:
            self._reached[series, node] = save.number
            self.touched.update(recent)
        if not self.newest or (save.priority, save.number) > (
            self.newest.priority,
            self.newest.number,
        ):
            self.newest = save

    def _delete(self, node: str, local: str, place: Place) -> None:
        if not (group := self.groups.get(place.name)):
            return
        files = group.files[place.name]
        copies = files.get(place.path, {})
        if node in copies and copies[node].local != local:
            return  # its folder was renamed
        for copy in filter(None, (copies.pop(node, None), copies.pop(RESTORED, None))):
            save = copy.save
            save.sizes.pop((node, place.path), None)
            if not is_unfinished(place.path):
                self._thinned.add(save)
                self.newly_deleted.add(place.name)
            self.touched.add(save)
        if not copies:
            files.pop(place.path, None)
