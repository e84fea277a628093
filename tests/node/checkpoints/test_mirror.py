"""Uploading a script's logs and results."""

import threading
import time
from types import SimpleNamespace as Fake

import pytest

from nodestage.node.checkpoints.mirror import Mirror
from nodestage.output.folder import Output
from nodestage.protocol.job import Location
from nodestage.system.deadline import Deadline
from support import read_tree, write_tree


@pytest.mark.parametrize(("limit_s", "place"), [(60, "out/files"), (0, "outbox")])
def test_an_upload_under_way_at_the_end_is_awaited_or_kept(tmp_path, limit_s, place):
    folder = write_tree(tmp_path / "folder", {"predictions.npy": "large"})
    output, began = Output(Location(str(tmp_path / "out"))), threading.Event()
    put = output.store.put
    output.store.put = lambda *args: (began.set(), time.sleep(1), put(*args))
    mirror = Mirror(folder, output, 1, "a", Fake(notice=lambda *_, **__: None))
    mirror.note("predictions.npy")
    assert began.wait(30)
    mirror.finish(Deadline(limit_s), tmp_path / "outbox")
    assert read_tree(tmp_path / place) == {"predictions.npy": b"large"}
