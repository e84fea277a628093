"""Reading files that TensorBoard's own code, and scripts, are still writing."""

import io
import json
import math
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from nodestage.node.metrics.curves import MOST_POINTS, CurveReader
from nodestage.node.metrics.gpus import parse_gpu_use
from nodestage.protocol.curves import GpuUse
from nodestage.system.deadline import Deadline
from support import write_tree


def records(*contents):
    writer = RecordWriter(file := io.BytesIO())
    for content in contents:
        writer.write(content)
    return file.getvalue()


def event(step, **value):
    return Event(step=step, summary=Summary(value=[Summary.Value(**value)])).SerializeToString()


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def series_of(*paths, reader=None):
    reader = reader or CurveReader()
    reader.read(map(str, paths), Deadline())
    return reader.curves().series


EVENTS = records(
    Event(file_version="brain.Event:2").SerializeToString(),
    event(0, tag="loss", simple_value=2.5),
    event(300, tag="loss", simple_value=0.0),
    event(1, tag="é", tensor=make_tensor_proto(np.float32(0.25))),
    event(2, tag="é", tensor=make_tensor_proto(np.float64(-3))),
    event(3, tag="é", simple_value=float("nan")),
    event(3, tag="text", tensor=make_tensor_proto("four")),
    event(3, tag="many", tensor=make_tensor_proto(np.ones(2, np.float32))),
    event(3, tag="image", image=Summary.Image(encoded_image_string=bytes(70_000))),
)
LINES = b"\xef\xbb\xbf" + lines(
    {"step": 0, "loss": 2.5, "done": False, "name": "x"},
    {"global_step": 300, "loss": 0, "é": float("inf")},
    [1, 2],
    {"id": 7, "score": 1},
    {"step": 1, "é": 0.25},
    {"step": 2, "é": -3},
    {"step": 9, "long": "x" * 70_000},
)


@pytest.mark.parametrize(
    ("name", "content"), [("tfevents.1", EVENTS), ("m.jsonl", LINES)], ids=type
)
@given(cuts=st.lists(st.integers(0, 400)))
def test_it_reads_the_same_however_the_file_arrives(tmp_path_factory, name, content, cuts):
    path, reader = tmp_path_factory.getbasetemp() / name, CurveReader()
    for cut in [*sorted(cuts), len(content)]:
        path.write_bytes(content[:cut])
        found = series_of(path, reader=reader)
    assert found == {"loss": [(0, 2.5), (300, 0)], "é": [(1, 0.25), (2, -3)]}


@given(st.binary(max_size=60))
def test_a_damaged_record_costs_only_itself(tmp_path_factory, junk):
    path = tmp_path_factory.getbasetemp() / "tfevents.damaged"
    path.write_bytes(records(junk, event(5, tag="kept", simple_value=1)))
    assert series_of(path)["kept"] == [(5, 1)]


@given(st.integers(1, 3000))
def test_a_long_run_is_thinned_evenly_and_keeps_both_ends(tmp_path_factory, count):
    path = tmp_path_factory.getbasetemp() / "long.jsonl"
    path.write_bytes(lines(*({"step": n, "loss": -n} for n in range(count))))
    points = series_of(path)["loss"]
    assert (points[0], points[-1]) == ((0, 0), (count - 1, 1 - count))
    assert min(count, MOST_POINTS // 2) <= len(points) <= MOST_POINTS + 1
    assert len(set(np.diff([x for x, _ in points[:-1]]))) <= 1


def test_a_resumed_script_replaces_the_steps_that_it_does_again(tmp_path):
    first = lines(*({"step": step, "loss": 1} for step in (1, 2, 3, 4)), {"step": 3, "loss": 2})
    write_tree(tmp_path, {"b.jsonl": first, "a.jsonl": lines({"step": 2, "loss": 3})})
    os.utime(tmp_path / "b.jsonl", (0, 0))
    assert series_of(tmp_path / "b.jsonl") == {"loss": [(1, 1), (2, 1), (3, 2)]}
    assert series_of(*tmp_path.iterdir()) == {"loss": [(1, 1), (2, 3)]}


def test_a_file_that_is_written_anew_is_read_anew(tmp_path):
    path, reader = tmp_path / "m.jsonl", CurveReader()
    for loss in (1, 22, 33, 4):
        path.write_bytes(lines({"step": 1, "loss": loss}))
        assert series_of(path, reader=reader) == {"loss": [(1, loss)]}


def test_many_figures_are_bounded_and_leave_room_for_the_loss(tmp_path):
    row = {"step": 1, "norm": {f"layer{n}": n for n in range(500)}, "loss": 1}
    found = series_of(write_tree(tmp_path, {"val/m.jsonl": lines(row)}) / "val/m.jsonl")
    assert len(found) == 33 and "val/loss" in found and "val/norm/layer0" in found


def test_only_the_ranks_own_gpus_count():
    said = "0, GPU-aa, 10, 1, 10\n1, GPU-bb, 50, 2, 10\n2, GPU-cc, 100, 9, 10\n"
    assert parse_gpu_use(said, "1,GPU-c", 2) == GpuUse(0.75, 0.9)
    assert parse_gpu_use(said, None, 1) == GpuUse(0.1, 0.1)
    assert parse_gpu_use("0, GPU-aa, [N/A], 5, 10", None, 1) == GpuUse(None, 0.5)
    assert parse_gpu_use("NVIDIA-SMI has failed, because", None, 1) is None


def test_a_loss_that_ends_in_nan_has_no_last_value(tmp_path):
    rows = (
        {"step": n, "loss": x, "lr": y}
        for n, (x, y) in enumerate([(1, 1), (2, math.nan), (math.nan, 3)])
    )
    (log := tmp_path / "m.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    reader = CurveReader()
    reader.read([str(log)], Deadline())
    assert reader.curves().last_values == {"loss": None, "lr": 3}
