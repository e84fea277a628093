"""Real uv, installing for nodes whose Python is not this one."""

import tarfile
from dataclasses import replace

import pytest

from nodestage.control.packages import archive_for, common_python
from nodestage.errors import NodestageError
from nodestage.protocol.packages import NodePython
from support.wheels import from_folder, write_wheel

NODES = NodePython(
    "3.10",
    "aarch64",
    (2, 35),
    {"torch": "2.4.0a0+f70bd71.nv24.6", "old": "1.0", "kit": "1.0"},
    {"kit": ['helper; extra == "more"']},
)


@pytest.fixture
def index(tmp_path, state):
    folder = tmp_path / "wheels"
    needs = ["torch>=2", "old", 'backport; python_version < "3.11"']
    write_wheel(folder, "tuner", metadata=[f"Requires-Dist: {each}" for each in needs])
    write_wheel(folder, "greedy", metadata=["Requires-Dist: torch>=3"])
    for name, version in (("torch", "3.0"), ("old", "2.0"), ("backport", "1.0"), ("helper", "1.0")):
        write_wheel(folder, name, version)
    for machine in ("x86_64", "aarch64"):
        tag = f"cp310-cp310-manylinux_2_28_{machine}"
        write_wheel(folder, "native", files={f"native/{machine}.so": ""}, tag=tag)
    return folder


def added(index, *wanted, python=NODES):
    return archive_for(from_folder(index, *wanted), python, 120)[1]


def test_only_what_the_nodes_lack_is_added_and_for_their_python(index):
    archive, said = archive_for(from_folder(index, "tuner", "native", "kit[more]"), NODES, 120)
    assert said == "backport 1.0, helper 1.0, native 1.0, tuner 1.0"
    with tarfile.open(archive) as tar:
        names = tar.getnames()
    assert "native/aarch64.so" in names and not any("torch" in name for name in names)
    assert added(index, "old>=2") == "old 2.0"
    assert added(index, "old", "torch").startswith("nothing")


def test_it_is_installed_once(index):
    first, _ = archive_for(wanted := from_folder(index, "helper"), NODES, 120)
    index.rename(index.with_name("gone"))
    assert archive_for(wanted, NODES, 120) == (first, "")


@pytest.mark.parametrize("wanted", ["greedy", "torch==3.0", "torch @ file://{}/torch-3.0-{}.whl"])
def test_there_is_never_a_second_torch(index, wanted):
    with pytest.raises(NodestageError, match=r"never replaced|beside the nodes' own"):
        added(index, wanted.format(index, "py3-none-any"))


def test_what_cannot_be_had_is_named(index):
    with pytest.raises(NodestageError, match=r"(?s)Python 3.10.*absent.*Check the names"):
        added(index, "absent")
    with pytest.raises(NodestageError, match="native"):
        added(index, "native", python=replace(NODES, glibc=(2, 17)))


def test_nodes_that_differ_get_what_any_lacks_or_are_refused():
    other = replace(NODES, glibc=(2, 31), packages={"torch": "2.3.1", "old": "1.10"})
    common = common_python({"a": NODES, "b": other})
    assert (common.glibc, common.packages) == ((2, 31), {"torch": "2.3.1", "old": "1.0"})
    for odd in (replace(NODES, version="3.12"), replace(NODES, packages={})):
        with pytest.raises(NodestageError, match=r"a has 3.10 for aarch64 with torch while b has"):
            common_python({"a": NODES, "b": odd})
