import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodestage.errors import NodestageError
from nodestage.node.cache.eviction import NOTHING, EntryUsage, NoSpace, Space, choose_evictions
from nodestage.node.cache.ledger import RANGE_BYTES
from nodestage.node.transfer.manifest import UnitKind, cut_units
from nodestage.protocol.steps import EvictCache, ListCache, Stage, Sweep, VerifyCache
from nodestage.stores import FileInfo
from support import read_tree, write_tree
from support.data import random_files, tar_bytes


@pytest.fixture
def three(project):
    """Three datasets of 1 MB, and a cache with room for two."""
    for name in "xyz":
        project.dataset(write_tree(project.folder / name, {"f": bytes(1_000_000)}), name)
    return project.set(cluster={"cache_limit": "2.5MB", "time_scale": 0.2})


def cached(project):
    return "".join(sorted(e.source[-1] for e in project.step(ListCache()).entries))


def test_the_least_recently_used_goes_first(three):
    for name in "xyxz":
        three.stage(name)
    assert cached(three) == "xz"


def test_data_in_use_is_never_evicted(three):
    with three.agents() as user:
        path = user.ask("a", Stage("x")).path
        three.stage("y")
        three.stage("z")
        assert cached(three) == "xz"
        assert [e.source[-1] for e in three.step(EvictCache(None)).in_use] == ["x"]
        three.set(cluster={"cache_limit": "1.5MB"})
        with pytest.raises(NodestageError, match=r"needs at least 980.0 KiB.*Running jobs hold"):
            three.stage("y")
        assert read_tree(path) == {"f": bytes(1_000_000)}


def test_a_killed_run_s_lease_ends_with_it(three):
    with three.agents() as user:
        user.ask("a", Stage("x"))
        three.kill_agent("a")
    assert len(three.step(EvictCache(["x"])).evicted) == 1
    assert three.cache_entries() == []


def test_what_cannot_fit_is_refused_before_copying_and_evicts_nothing(three, web):
    three.stage("x")
    web.files["big"] = bytes(3_000_000)
    with pytest.raises(NodestageError, match=r"2.9 MiB, and 2.4 MiB is free under the limit"):
        three.dataset(f"{web.url}/big").stage()
    assert (web.sent_bytes, cached(three)) == (0, "x")


def test_an_archive_whose_contents_do_not_fit_leaves_nothing(three):
    write_tree(three.folder, {"small.tgz": tar_bytes({"zeros": bytes(9_000_000)}, "gz")})
    with pytest.raises(NodestageError, match=r"Raise `cluster\.cache_limit`"):
        three.dataset("small.tgz").stage()
    assert three.cache_entries() == []


def test_sweep_trims_to_the_limit(three):
    three.stage("x")
    three.stage("y")
    swept = three.set(cluster={"cache_limit": "1.5MB"}).step(Sweep())
    assert ([e.source[-1] for e in swept.evicted], cached(three)) == (["x"], "y")


@pytest.mark.parametrize("harm", ["flip", "purge", "add"])
def test_a_damaged_copy_is_mended_by_reading_only_what_is_wrong(project, harm):
    files = random_files(20, 1000)
    copy = Path(project.dataset(write_tree(project.folder / "s", files)).stage().path)
    victim = copy / min(files)
    for path in (victim, victim.parent):
        path.chmod(0o755)
    if harm == "flip":
        victim.write_bytes(files[min(files)][::-1])
        assert project.step(VerifyCache()).entries[0].damaged == [min(files)]
    elif harm == "purge":
        victim.unlink()
    else:
        victim.with_name("labels.cache").write_text("a script that ran as root")
    mended = project.stage()
    assert (read_tree(mended.path), mended.origin_bytes) == (files, 1000 * (harm != "add"))


spaces = st.builds(Space, st.integers(0, 100), st.integers(0, 100))
usages = st.lists(st.tuples(spaces, st.booleans(), st.integers())).map(
    lambda found: [EntryUsage(str(n), t, NOTHING, u, at) for n, (t, u, at) in enumerate(found)]
)


@given(spaces, spaces, st.integers(0, 400) | st.just(math.inf), usages)
def test_eviction_takes_the_oldest_idle_entries_and_no_more(needed, free, limit, usages):
    def fits(gone):
        left = sum(t.taken.bytes for t in usages if t not in gone)
        return sum((t.taken for t in gone), free).holds(needed) and left + needed.bytes <= limit

    idle = sorted((t for t in usages if not t.in_use), key=lambda t: t.last_used)
    if not fits(idle):
        with pytest.raises(NoSpace):
            choose_evictions(needed, free, limit, usages)
        return
    keys, _ = choose_evictions(needed, free, limit, usages)
    gone = idle[: len(keys)]
    assert keys == [t.key for t in gone]
    assert fits(gone) and not (gone and fits(gone[:-1]))


@given(st.lists(st.integers(0, 4 * RANGE_BYTES) | st.just(RANGE_BYTES)), st.booleans())
def test_the_parts_cover_every_byte_once(sizes, ranges):
    files = [FileInfo(str(n), size, "v") for n, size in enumerate(sizes)]
    reached = {}
    for unit in cut_units(files, 1000, ranges, lambda path: False):
        for path, size, _ in unit.files:
            assert unit.offset == reached.get(path, 0)
            reached[path] = unit.offset + (size if unit.kind is UnitKind.FILES else unit.size_bytes)
    assert list(reached.values()) == sizes
