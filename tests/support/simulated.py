"""A job whose nodes, clock and store are simulated, around the real code that decides on saves."""

import contextlib
import itertools
import zlib
from dataclasses import dataclass, replace

from nodestage.errors import NotFound
from nodestage.node.attempt.node_states import NodeStates
from nodestage.node.attempt.uploads import Uploads
from nodestage.node.checkpoints.claim import Claimed
from nodestage.node.checkpoints.commits import Commits
from nodestage.node.checkpoints.evidence import RanksState
from nodestage.node.checkpoints.fallback import blame_for
from nodestage.output import catalog
from nodestage.output.folder import Output, checkpoint_path
from nodestage.output.layout import Layout, may_be_pointer
from nodestage.protocol.checkpoints import (
    CommitFile,
    FileAction,
    FileChange,
    FolderOrder,
    FolderState,
    Pointer,
    Scan,
    Snapshot,
    SnapshotStatus,
)
from nodestage.protocol.coordination import NodeState
from nodestage.protocol.job import Device, Launcher, NetworkChoice, Node, ResolvedJob, Training
from nodestage.protocol.timing import Timing

TICK_S = 0.25


class MemoryOutput(Output):
    url, readers = "out", 1

    def __init__(self):
        self.store, self.timing, self.damaged = self, Timing(), []
        self.content, self.reads, self.uploads = {}, 0, []

    def ask(self, call):
        return call()

    def put(self, path, content):
        self.content[path] = content

    def get(self, path):
        self.reads += 1
        if path not in self.content:
            raise NotFound(path)
        return self.content[path]

    def names(self, folder):
        return [path[len(folder) + 1 :] for path in self.content if path.endswith(".json")]

    def url_of(self, what):
        return what if isinstance(what, str) else checkpoint_path(what.id, what.name)

    def is_superseded(self, attempt):
        return False

    def _read_commits(self, ids):
        return list(map(self.read_commit, ids))

    def remove_checkpoint(self, commit_id):
        for path in [path for path in self.content if path.startswith(f"checkpoints/{commit_id}")]:
            del self.content[path]

    def files_of(self, commit):
        return {f.path: self.content[checkpoint_path(commit.id, f.path)] for f in commit.files}


@dataclass(frozen=True)
class File:
    content: str
    stamp: tuple
    is_open: bool = False
    is_link: bool = False


class SimulatedNode:
    def __init__(self, job, name, files):
        self.job, self.name = job, name
        self.files, self.seen, self.restored = dict(files), dict(files), dict(files)
        self.scans, self.count, self.look, self.heard_order = [], 0, 0, 0
        self.snapshots, self.copies, self.notes, self.kept = {}, {}, {}, []
        self.order, self.ended, self.frozen_until = FolderOrder(), False, 0

    def scan(self, last=False):
        changes = [FileChange(path, None) for path in self.seen.keys() - self.files.keys()]
        for path, file in reversed(self.files.items()):
            if file != (old := self.seen.get(path)):
                small = may_be_pointer(path) or self.job.layout.is_marker(path) or file.is_link
                pointer = Pointer(file.content, file.is_link) if small else None
                anew = not old or (old.stamp != file.stamp and not old.is_open)
                changes.insert(0, FileChange(path, file.stamp, file.is_open, anew, pointer))
        self.seen = dict(self.files)
        if changes or last or self.order.look != self.look:
            self.count, self.look = self.count + 1, self.order.look
            self.scans.append(Scan(self.count, changes, False, self.look, self.job.signalled, last))
        self.ended = last

    def obey(self):
        order = self.order
        self.scans = [scan for scan in self.scans if scan.number > order.heard_scan]
        for each in order.files:
            self.heard_order = each.number
            if each.action is FileAction.REMOVE:
                self.job.delete(self.name, each.path)
            elif each.action is FileAction.KEEP:
                self.kept.append(each.path)
        keys = {each.key for each in order.checkpoints}
        self.snapshots = {key: each for key, each in self.snapshots.items() if key in keys}
        for each in order.checkpoints:
            if each.key not in self.snapshots:
                self.snapshots[each.key] = self.snapshot(each.key, each.plan)
            elif each.note:
                self.notes[each.key] = each.note
                self.job.noted[each.key] = each.note
                self.snapshots[each.key] = Snapshot(
                    SnapshotStatus.NOTED, lacks_replicas=not self.job.copies_replicas
                )
            elif each.upload and self.job.now >= self.job.output_down_until:
                self.upload(each.key)

    def snapshot(self, key, plan):
        for local, stamp in plan.files.values():
            if local not in self.files or self.files[local].stamp != (
                stamp or self.restored[local].stamp
            ):
                return Snapshot(SnapshotStatus.STALE)
        copy = {path: self.files[local].content for path, (local, _) in plan.files.items()}
        copy |= {path: self.files[path].content for path in plan.extras if path in self.files}
        self.copies[key] = copy
        files = [CommitFile(p, len(text), zlib.crc32(text.encode())) for p, text in copy.items()]
        words = [word for text in copy.values() for word in text.split() if not word.isdigit()]
        return Snapshot(SnapshotStatus.TAKEN, files, words)

    def upload(self, key):
        if self.snapshots[key].status is SnapshotStatus.NOTED:
            for path in (note := self.notes[key]).own:
                self.job.output.put(checkpoint_path(note.commit.id, path), self.copies[key][path])
                self.job.output.uploads.append(path)
            self.snapshots[key] = Snapshot(SnapshotStatus.UPLOADED)


class SimulatedJob:
    """`nodes` is like "a:2,b:1". A file's content is text, and its size is given apart."""

    def __init__(self, nodes="a:1", keep=None, pattern=None, marker=None, **tiers):
        self.output, self.layout = MemoryOutput(), Layout(pattern, marker)
        self.now, self.attempt, self.output_down_until = 0.0, 0, 0.0
        self.warnings, self.after_commit = [], lambda: None
        self.training = Training(["x"], None, Launcher.TORCHRUN, Device.CPU, True, keep, 2.0, 5.0)
        self.training = replace(self.training, checkpoint_pattern=pattern, checkpoint_marker=marker)
        self.training = replace(self.training, **tiers)
        self.copies_replicas = True
        self.noted = {}  # in this attempt, by key
        self._stamps = itertools.count(1)
        self.start(nodes)

    def start(self, nodes=None, carried=()):
        """Begin an attempt, and return the folder that it is given."""
        if nodes:
            pairs = [each.split(":") for each in nodes.split(",")]
            self.gang = [Node(name, int(ranks), "/", 1) for name, ranks in pairs]
        network = NetworkChoice([], None, None)
        job = ResolvedJob("j", self.gang, {}, 0, 0, network, [], 0, None, None, None, self.training)
        self.attempt, self.signalled, self.ranks = self.attempt + 1, False, RanksState.RUNNING
        self.noted = {}
        claimed = Claimed(self.attempt, commits=self.output.commits(1))
        self.commits = Commits(self.output, claimed, self.training.keep_checkpoints)
        self.states = NodeStates([node.name for node in self.gang])
        self.uploads = Uploads(job, (self.attempt, 0), {}, self.states, lambda: self.now, carried)
        self.commits.is_deleted = self.uploads.tracker.table.is_deleted
        known = {c.id: c for c in (*claimed.commits, *(each.as_commit() for each in carried))}
        self.restore, self.committed = catalog.plan_restore(known.values()), None
        before, self._carried = self.nodes if carried else {}, carried
        folder = self.folder_of(self.restore)
        if self.restore:
            self.uploads.tracker.add_restored(self.restore)
        files = {path: File(text, (1, 0, next(self._stamps))) for path, text in folder.items()}
        self.nodes = {node.name: SimulatedNode(self, node.name, files) for node in self.gang}
        for name, old in before.items():
            new = self.nodes[name]
            new.snapshots, new.copies, new.notes = old.snapshots, old.copies, old.notes
        return folder

    def files_of(self, commit):
        held = {}
        for each in (each for each in self._carried if each.draft.id == commit.id):
            for node, files in each.owners.items():
                held |= {file.path: self.nodes[node].copies[each.key][file.path] for file in files}
        stored = [file for file in commit.files if file.path not in held]
        found = held | self.output.files_of(replace(commit, files=stored))
        return {file.path: found[file.path] for file in commit.files}

    def folder_of(self, restore):
        folder = {}
        for commit in [*restore.beside, restore.commit] if restore else []:
            folder |= self.files_of(commit)
        pointers = restore.commit.pointers if restore else {}
        return folder | {path: pointer.text for path, pointer in pointers.items()}

    @property
    def whole_on_nodes(self):
        """The files of each checkpoint whose snapshots all nodes have had in this attempt."""
        for key, note in self.noted.items():
            keys = (key, *(e.key for e in self._carried if e.draft.id == note.commit.id))
            copies = (node.copies.get(k, {}) for k in keys[::-1] for node in self.nodes.values())
            held = {path: text for copy in copies for path, text in copy.items()}
            stored = [file for file in note.commit.files if file.path not in held]
            with contextlib.suppress(KeyError):  # it is pruned
                yield held | self.output.files_of(replace(note.commit, files=stored))

    @property
    def resume(self):
        return self.restore and self.layout.resume_path(self.restore.commit)

    @property
    def stored(self):
        """The label and trust of each commit, oldest first."""
        return [(c.label, c.trust.value) for c in self.output.commits(1, every=True)]

    def write(self, nodes, path, content="", size=10_000, **how):
        for node in nodes:
            stamp = size, next(self._stamps), 0
            self.nodes[node].files[path.format(node=node)] = File(str(content), stamp, **how)

    def delete(self, node, name):
        files = self.nodes[node].files
        for path in [path for path in files if catalog.holds(name, path)]:
            del files[path]

    def rename(self, node, name, to):
        files = self.nodes[node].files
        for path in [path for path in files if catalog.holds(name, path)]:
            files[to + path[len(name) :]] = files.pop(path)

    def run(self, seconds=5.0):
        for _ in range(round(seconds / TICK_S)):
            self.tick()

    def tick(self):
        self.now += TICK_S
        for node in self.nodes.values():
            if node.name in self.states.lost or self.now < node.frozen_until:
                continue
            if not node.ended:
                node.scan(last=self.ranks is not RanksState.RUNNING)
            state = FolderState(node.scans, dict(node.snapshots), None, node.heard_order)
            self.states.latest[node.name] = NodeState(node.name, folder=state)
            node.order = self.uploads.hear(node.name, state)
            node.obey()
        if request := self.uploads.to_commit(self.committed):
            self.commits.commit(request[1])
            self.commits.prune()
            self.committed = request
            self.after_commit()
        self.warnings += self.uploads.advance(self.ranks, stopping=self.signalled)

    def end(self, ranks, lost=(), in_place=False):
        """With `in_place`, return what is left to upload as soon as the nodes have it whole."""
        self.ranks = ranks
        self.states.lost.update(lost)
        for node in self.nodes.values():
            node.files = {path: replace(file, is_open=False) for path, file in node.files.items()}
        for _ in range(1000):
            self.tick()
            if in_place and self.uploads.is_whole_on_nodes:
                return self.uploads.hand_over(self.committed)[0]
            if self.uploads.is_done:
                self.tick()
                self.warnings += self.uploads.not_kept()
                return []
        raise AssertionError("the attempt does not end")

    def crash(self, lost=()):
        """End the attempt by a kill, and return the folder that the next is given."""
        self.end(RanksState.CRASHED, lost)
        return self.start()

    def raise_at_once(self, signature="exit code 1: KeyError"):
        self.end(RanksState.CRASHED)
        resumed = self.restore and self.restore.commit
        blame = blame_for(signature, resumed, self.commits.known, "")
        for commit in blame.revised:
            self.commits.commit(commit)
        self.warnings.append(blame.remark)
        return self.start()

    def finish(self):
        self.end(RanksState.FINISHED)
        return catalog.last_checkpoint(self.commits.known)
