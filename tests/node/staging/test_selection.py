"""Patterns, and shares of a dataset that is larger than one disk."""

import collections
import io
import tarfile
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodestage.errors import NodestageError
from nodestage.node.archives.tar_headers import small_files
from nodestage.node.staging.repartition import own_files, repartition
from nodestage.node.staging.selection import Partitioner, Selection, weigh
from nodestage.protocol.job import ResolvedDataset
from nodestage.stores import FileInfo
from nodestage.system.files import remove_tree
from nodestage.system.patterns import matcher
from support import read_tree, write_tree
from support.data import archive_bytes, random_files

SAMPLES = {
    f"train/{label}/{n}.{kind}": bytes(4000 if kind == "jpg" else 1)
    for label in "wxyz"
    for n in range(30)
    for kind in ("jpg", "cls")
}
SHARDS = {f"shards/s-{n}-of-6": bytes(4000) for n in range(6)}
INDEXES = {f"idx_files/s-{n}-of-6.idx": b"0 1" for n in range(6)}
FILES = {**SAMPLES, **SHARDS, **INDEXES, "labels.csv": b"everywhere"}


def source(project, suffix):
    files = {f"x{suffix}": archive_bytes(FILES, suffix)} if suffix else FILES
    return write_tree(project.folder / "source", files) / (f"x{suffix}" if suffix else "")


@pytest.mark.parametrize("suffix", ["", ".tar", ".zip"])
def test_patterns_narrow_a_dataset(project, suffix):
    project.dataset(
        source(project, suffix), include=["train/[wx]", "*.csv"], exclude="*.cls, 1?.jpg"
    )
    wanted = {f"train/{label}/{n}.jpg" for label in "wx" for n in range(30) if not 10 <= n < 20}
    assert read_tree(project.stage().path).keys() == wanted | {"labels.csv"}
    with pytest.raises(NodestageError, match="Check the patterns"):
        project.dataset(source(project, suffix), include="*.jpeg").stage()


@pytest.mark.parametrize("suffix", ["", ".tar", ".zip"])
def test_shares_follow_the_ranks_mix_the_classes_and_keep_samples_whole(project, suffix):
    project.set(cluster={"nodes": "a:2,b:1"}).dataset(
        source(project, suffix), placement="partition"
    )
    copies = project.stage_together()
    a, b = (set(read_tree(copy.path)) for copy in copies)
    assert (a | b, a & b) == (set(FILES), {"labels.csv"})
    for share, per_class in ((a, 20), (b, 10)):
        classes = collections.Counter(path.split("/")[1] for path in share if path.endswith(".jpg"))
        assert len(classes) == 4 and all(abs(n - per_class) <= 1 for n in classes.values())
        assert all(path.replace(".jpg", ".cls") in share for path in share)
        assert all(f"idx_files/{path[7:]}.idx" in share for path in share & SHARDS.keys())
    assert [round(copy.share, 2) for copy in copies] == [0.67, 0.33]
    assert [copy.origin_bytes for copy in project.stage_together()] == [0, 0]
    copies = project.set(cluster={"nodes": "b:1,a:1"}).stage_together()
    b, a = (set(read_tree(copy.path)) for copy in copies)
    assert (a | b, a & b) == (set(FILES), {"labels.csv"}) and abs(len(a) - len(b)) < 5


@pytest.mark.parametrize("suffix", [".tar", ".zip"])
def test_an_archive_that_is_shared_out_is_still_read_once(project, web, suffix):
    files = random_files(400, 400_000)  # more than the relay's window
    web.files[f"x{suffix}"] = packed = (
        archive_bytes(files, suffix) if suffix == ".tar" else stored(files)
    )
    web.etags = False
    project.set(cluster={"nodes": 4}).dataset(f"{web.url}/x{suffix}", placement="partition")
    shares = [read_tree(copy.path) for copy in project.stage_together()]
    assert [len(share) for share in shares] == [100] * 4 and collections.ChainMap(*shares) == files
    assert web.sent_bytes < 1.05 * len(packed)


def stored(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def test_names_as_datasets_have_them():
    partitioner = Partitioner([0.5, 0.5])
    assert [partitioner.node_of(f"cat/cat.{n}.jpg", 1) for n in range(4)] == [0, 1, 0, 1]
    for first, second in [
        ("a/7.bin", "a/7.cls"),
        ("s.jsonl", "i/s.jsonl.idx"),
        ("t.tar.gz", "t.idx"),
    ]:
        assert partitioner.node_of(first, 10**6) == partitioner.node_of(second, 1)
    paths = ["test/a", "x/y/test/a", "contest/a", "x/contest/a"]
    assert list(filter(matcher(["**/test/**"]).match, paths)) == paths[:2]


def test_a_changed_source_leaves_samples_where_they_are(project):
    folder = write_tree(project.folder / "source", SAMPLES)
    project.set(cluster={"nodes": "a:2,b:1,c:1"}).dataset(folder, placement="partition")
    before = [read_tree(copy.path) for copy in project.stage_together()]
    changes = {"train/w/!new.jpg": bytes(4000), "train/w/0.jpg": bytes(9000)}
    write_tree(folder, changes)
    (folder / "train/x/3.jpg").unlink()
    copies = project.stage_together()
    after = [read_tree(copy.path) for copy in copies]
    assert sum(copy.origin_bytes for copy in copies) == 13_000
    assert sorted(item for tree in after for item in tree.items()) == sorted(
        read_tree(folder).items()
    )
    assert all(
        old.keys() - new.keys() <= {"train/x/3.jpg"} for old, new in zip(before, after, strict=True)
    )

    remove_tree(project.scratch / "b")  # a new disk gets the very share that the old one had
    copies = project.stage_together()
    assert [read_tree(copy.path) for copy in copies] == after
    assert [bool(copy.origin_bytes) for copy in copies] == [False, True, False]


@given(
    st.lists(st.integers(1, 4), min_size=2, max_size=5),
    st.sets(st.integers(0, 300), min_size=1),
    st.sets(st.integers(0, 300), min_size=1),
)
def test_repartitioning_gives_each_file_one_node_and_keeps_the_shares(ranks, old, new):
    dataset = ResolvedDataset("", "never", True, False, [], [], True, [])
    weights = [count / sum(ranks) for count in ranks]

    def shares(numbers, held):
        files = [FileInfo(f"{n:03}.jpg", 1, "v") for n in sorted(numbers)]
        owners = repartition(files, held, Selection(dataset, ""), weights)
        return {
            node: list(own_files(files, owners, Selection(dataset, "", weights, node), node))
            for node in range(len(ranks))
        }

    after = shares(new, shares(old, {}))
    assert sorted(int(file.path[:3]) for share in after.values() for file in share) == sorted(new)
    assert all(len(after[n]) <= 1.05 * w * (len(new) + sum(ranks)) for n, w in enumerate(weights))
    assert shares(new, after) == after


def test_space_caps_a_share_and_too_little_in_all_is_named(project):
    project.dataset(source(project, ""), placement="partition")
    a, b = project.set(cluster={"nodes": "a:9,b:1", "cache_limit": "700KB"}).stage_together()
    assert a.files + b.files == len(FILES) + 1 and 0.5 < a.share < 0.7
    a, _ = project.set(cluster={"nodes": "c,d", "cache_limit": "400KB"}).stage_together()
    assert "the nodes have room for less (c " in str(a)


@given(
    st.lists(st.tuples(st.integers(1, 8), st.integers(1, 1000)), min_size=1), st.integers(1, 3000)
)
def test_weights_add_up_and_fit(nodes, size):
    ranks, capacities = zip(*nodes, strict=True)
    if (weights := weigh(ranks, capacities, size)) is None:
        assert sum(capacities) < size
        return
    assert sum(weights) == pytest.approx(1)
    assert all(
        0 < w * size <= capacity + 1e-6 for w, capacity in zip(weights, capacities, strict=True)
    )
    uncapped = [
        w / n
        for w, n, capacity in zip(weights, ranks, capacities, strict=True)
        if w * size < capacity - 1e-6
    ]
    assert uncapped == pytest.approx(uncapped[:1] * len(uncapped))


@given(
    st.lists(
        st.tuples(st.text("aé世/ .\n=", min_size=1, max_size=130), st.binary(max_size=700)),
        max_size=6,
    ),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    st.integers(0, 5000),
)
def test_the_fast_tar_reader_agrees_with_tarfile_as_far_as_it_reads(members, kind, flipped):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=kind) as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(content), 1.5
            tar.addfile(info, io.BytesIO(content))
    data = packed.getvalue()
    found = [(name, bytes(content)) for name, content, *_ in small_files(data, 0)]
    assert found == members[: len(found)]
    if not any("\n" in name or name.endswith("/") for name, _ in members):
        assert len(found) == len(members)
    small_files(data[:flipped] + b"-" + data[flipped + 1 :], 0)  # damage raises nothing
