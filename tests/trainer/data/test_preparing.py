"""What is done once per cached copy: indexing, checking and shrinking; and on shares of one."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from nodestage import NodestageError
from nodestage.node.cache.cache import Cache
from nodestage.node.cache.scratch import Scratch
from nodestage.node.staging.selection import Partitioner
from support import write_tree
from support.data import picture, tar_bytes
from support.layouts import Listener, contents, marked, opened, tfrecord

JPEG = picture("red", (200, 150), "JPEG")
PNG = picture("red", (60, 50))
BAD = {
    "empty.jpg": (b"", "empty"),
    "gif.jpg": (picture("red", kind="GIF"), "a GIF"),
    "half.jpg": (JPEG[: len(JPEG) // 2], "cut short"),
    "half.png": (PNG[: len(PNG) // 2], "cut short"),
    "page.jpg": (b"<html>gone</html>", "a web page"),
}
GOOD = {
    "padded.jpg": JPEG + bytes(99),
    "png.jpg": PNG,
    **{f"a.{kind}": picture("red", kind=kind) for kind in ("bmp", "tiff", "webp", "ppm")},
}


@pytest.fixture
def entry(tmp_path):
    cache = Cache(Scratch(str(tmp_path)), None)
    lease = cache.lease("source", "version")
    lease.entry.update(disk_bytes=1000)
    lease.entry.cache, lease.entry.lease = cache, lease
    return lease.entry


class Watcher(Listener):
    def __init__(self):
        super().__init__()
        self.activities = set()

    def advanced(self, activity):
        self.activities.add(activity)


def work_done(entry, **keys):
    opened(entry.data, company=(watcher := Watcher()), **keys)
    return watcher.activities


def test_bad_images_are_all_named_and_fail_the_run_or_are_left_out(tmp_path):
    files = {**GOOD, **{name: content for name, (content, _) in BAD.items()}}
    write_tree(tmp_path, {f"train/a/{name}": content for name, content in files.items()})
    write_tree(tmp_path, {"val.tar": tar_bytes({"a/1.jpg": JPEG, "a/2.jpg": b""})})
    with pytest.raises(NodestageError, match=r"6 image\(s\) cannot be used") as caught:
        opened(tmp_path)
    for name, (_, what) in BAD.items():
        assert f"train/a/{name} is {what}" in str(caught.value)
    assert "val.tar/a/2.jpg is empty" in str(caught.value)

    data = opened(tmp_path, bad_images="skip", company=(heard := Listener()))
    index = data.train.index
    assert {index.name(n)[8:]: index.read(n) for n in range(len(index))} == GOOD
    one_class, *named = heard.said
    assert "one class" in one_class
    assert (data.left_out, len(named), data.val.samples) == (6, 6, 1)


def test_damage_in_the_middle_is_found_by_decoding(tmp_path):
    write_tree(
        tmp_path, {"a/1.png": PNG, "a/2.png": PNG[:60] + bytes(500) + PNG[560:], "b/1.png": PNG}
    )
    assert opened(tmp_path).train.samples == 3
    with pytest.raises(NodestageError, match=r"a/2\.png is damaged"):
        opened(tmp_path, check_images="decode")


def test_it_is_done_once_per_copy_and_counted_and_evicted_with_it(entry):
    pairs = {"1.jpg": JPEG, "1.cls": b"0", "2.png": PNG, "2.cls": b"1"}
    write_tree(entry.data, {"a.tgz": tar_bytes(pairs, "gz")})
    everything = {"indexing", "checking images", "shrinking images"}
    with ThreadPoolExecutor(4) as ranks:
        list(ranks.map(lambda _: opened(entry.data, shrink=64), range(4)))
    assert sorted(path.name.partition("-")[0] for path in entry.derived.iterdir()) == [
        *("checked", "index", "lock", "shrunk", "unpacked")
    ]
    assert [path.name for path in entry.data.iterdir()] == ["a.tgz"]
    assert work_done(entry, shrink=64, label_offset=0, bad_images="skip") == set()
    assert work_done(entry, shrink=64, image_key="jpg") == everything

    for pattern in ("unpacked/*", "index-*/train.label.npy"):
        for path in entry.derived.glob(pattern):
            path.write_bytes(b"x" * path.stat().st_size if "npy" in pattern else b"")
        assert work_done(entry) == {"indexing"}
        assert opened(entry.data).train.index.read(0) == JPEG

    assert entry.usage().taken.bytes == entry.describe().disk_bytes > len(JPEG) + 1000
    entry.lease.release()
    entry.cache.evict(lambda _: True)
    assert not entry.derived.exists()


def test_a_mended_copy_is_indexed_anew(entry):
    write_tree(entry.data, {"a/1.jpg": b"", "a/2.jpg": JPEG, "b/1.jpg": JPEG})
    assert opened(entry.data, bad_images="skip").left_out == 1
    entry.cache.unpublish(entry, entry.lease.lock)
    write_tree(entry.partial, {"a/1.jpg": JPEG})
    entry.publish()
    assert opened(entry.data).train.samples == 3


def test_shrinking_keeps_the_shape_the_right_way_up_and_spares_small_images_and_validation(
    tmp_path,
):
    turned, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    Image.new("CMYK", (300, 100)).save(turned, "JPEG", exif=exif)
    files = {"train/a/0.jpg": b"", "train/a/1.jpg": JPEG, "train/a/2.jpg": turned.getvalue()}
    files |= {"train/b/1.png": PNG, "val/a/1.jpg": JPEG}
    data = opened(tmp_path, files, shrink=60, bad_images="skip")
    sizes = [Image.open(io.BytesIO(data.train.index.read(n))).size for n in range(2)]
    assert sizes == [(80, 60), (60, 180)]
    assert (data.train.index.read(2), data.val.index.read(0)) == (PNG, JPEG)


class Node(Listener):
    def __init__(self, number, table, barrier):
        super().__init__()
        self.number, self.table, self.barrier = number, table, barrier

    def gather(self, value):
        self.table[self.number] = value
        self.barrier.wait(20)
        values = list(self.table)
        self.barrier.wait(20)
        return values


def on_shares(root, files, nodes=3, **keys):
    """Dealt out as staging does. Each node's data, or its error."""
    partitioner, table, barrier = (
        Partitioner([1 / nodes] * nodes),
        [None] * nodes,
        threading.Barrier(nodes),
    )
    for path, content in sorted(files.items()):
        everywhere = path.endswith((".txt", ".csv"))
        for node in range(nodes) if everywhere else [partitioner.node_of(path, len(content))]:
            write_tree(root / str(node), {path: content})

    def open_share(n):
        try:
            return opened(root / str(n), company=Node(n, table, barrier), partitioned=True, **keys)
        except NodestageError as error:
            return error

    with ThreadPoolExecutor(nodes) as pool:
        return list(pool.map(open_share, range(nodes)))


SAMPLES = [(str(n), "abcd"[n % 4]) for n in range(8)]
LIST = "".join(f"{n}.jpg,{c}\n" for n, c in SAMPLES).encode()
SHARED = {
    "folders": {f"train/{c}/{n}.jpg": marked(n) for n, c in SAMPLES}
    | {"val/d/0.jpg": marked("v"), **{f"test/a/{n}.jpg": marked("t") for n in range(3)}},
    "list": {f"train/{n}.jpg": marked(n) for n, _ in SAMPLES}
    | {"train.csv": LIST, "val/0.jpg": marked("v"), "val.csv": b"0.jpg,d"},
    "one folder": {f"all/{n}.jpg": marked(n) for n in [*"01234567", "v"]}
    | {"train.csv": LIST, "val.csv": b"v.jpg,d"},
    "records": {f"train-{n}.tfrecord": tfrecord([(marked(n), c.encode())]) for n, c in SAMPLES}
    | {"val-0.tfrecord": tfrecord([(marked("v"), b"d")])},
    "shards": {
        f"{'val' if n == 'v' else 'train'}/{n}.tar": tar_bytes(
            {"1.jpg": marked(n), "1.cls": c.encode()}
        )
        for n, c in [*SAMPLES, ("v", "d")]
    },
}


@pytest.mark.parametrize("layout", SHARED)
def test_shares_add_up_to_the_whole_and_agree_on_the_classes(tmp_path, layout):
    shares = on_shares(tmp_path, SHARED[layout])
    assert [share.classes for share in shares] == [list("abcd")] * 3
    assert sorted(pair for share in shares for pair in contents(share, "train")) == SAMPLES
    assert [pair for share in shares for pair in contents(share, "val") or []] == [("v", "d")]
    assert {share.train.shares for share in shares} == {tuple(len(s.train.index) for s in shares)}


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (SHARED["folders"] | {"train/a/4.jpg": b""}, "train/a/4.jpg is empty"),
        (SHARED["list"] | {"train.csv": LIST + b"9.jpg,a"}, "1 image(s) cannot be used:\n  9.jpg"),
        (dict([*SHARED["records"].items()][-3:]), "2 of 3 nodes got training samples"),
    ],
)
def test_what_is_wrong_with_one_share_fails_all_nodes_alike(tmp_path, files, said):
    errors = {str(error) for error in on_shares(tmp_path, files)}
    assert len(errors) == 1 and said in errors.pop()
