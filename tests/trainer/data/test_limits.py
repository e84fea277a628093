"""Input beyond a limit is refused by name, in a process with little memory."""

import gzip
import subprocess
import sys

import pytest

from nodestage import NodestageError
from nodestage.trainer.data import limits
from support import write_tree
from support.data import tar_bytes
from support.layouts import marked, opened, parquet

OPEN = """
import re, resource, sys
from pathlib import Path
from nodestage import NodestageError
from nodestage.trainer.data.dataset import Collective, DataRequest, open_data
from nodestage.trainer.data.local import DatasetFolder
resource.setrlimit(resource.RLIMIT_FSIZE, (128 << 20,) * 2)
now = int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_AS, (now + (64 << 20),) * 2)
try:
    request = DataRequest(DatasetFolder(Path(sys.argv[1])), check_images="none")
    print(open_data(request, Collective()).train)
except NodestageError as error:
    print(error)
"""
A = marked("a")


def zeros():
    return gzip.compress(bytes(16 << 20)) * 600


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.tfrecord.gz", zeros, "a.tfrecord.gz expands to more than 250 times"),
        ("a.tar.gz", zeros, "a.tar.gz expands to more than 250 times"),
        ("train.txt", lambda: b"1.jpg a\n2.jpg " + b"x" * (40 << 20), "1.0 MiB in line 2"),
        ("train.txt", lambda: b"\n" * (limits.ROWS + 1), "more than 100,000,000 lines"),
    ],
)
def test_a_bomb_is_refused_in_64_mib_of_memory_and_128_of_disk(tmp_path, name, content, said):
    write_tree(tmp_path, {name: content()} | ({"1.jpg": A} if name == "train.txt" else {}))
    answer = subprocess.run([sys.executable, "-c", OPEN, tmp_path], capture_output=True, text=True)
    (tmp_path / name).unlink()
    assert said in answer.stdout, answer.stderr


def test_a_long_label_file_is_read_in_64_mib_of_memory(tmp_path):
    write_tree(tmp_path, {"1.jpg": A, "2.jpg": A, "train.txt": "1.jpg a\n2.jpg b\n" * 100_000})
    answer = subprocess.run([sys.executable, "-c", OPEN, tmp_path], capture_output=True, text=True)
    assert "samples=200000" in answer.stdout, answer.stderr


def test_a_parquet_bomb_is_refused_by_what_it_declares(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "EXPANSION_ALLOWANCE_BYTES", 1000)
    with pytest.raises(NodestageError, match="expands to more than"):
        opened(tmp_path, {"a.parquet": parquet({"image": [bytes(4 << 20)], "label": [0]})})


def test_tars_nest_only_so_deep(tmp_path):
    content = tar_bytes({"a/1.jpg": A})
    for _ in range(limits.TAR_DEPTH):
        content = tar_bytes({"a.tar": content})
    with pytest.raises(NodestageError, match="a tar within 4 others"):
        opened(tmp_path, {"a.tar": content})
