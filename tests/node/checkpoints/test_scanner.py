"""Finding the changes in a real folder."""

import os
import random
import shutil
import time

import pytest

from nodestage.node.checkpoints.scanner import FolderScanner, stamp_of
from nodestage.output.layout import Layout
from nodestage.protocol.checkpoints import Pointer
from support import write_tree


@pytest.fixture
def scanner(tmp_path):
    return FolderScanner(tmp_path, Layout())


def at_rest(scanner):
    time.sleep(0.03)  # longer than a step of the file system's clock
    scanner.scan(()), scanner.scan(())


def test_a_rewritten_or_replaced_file_is_told_from_one_that_grows(tmp_path, scanner):
    def anew():
        (change,) = scanner.scan(())
        at_rest(scanner)
        return change.anew

    file = write_tree(tmp_path, {"last.pt": "one"}) / "last.pt"
    assert anew()
    with file.open("a") as more:
        more.write(" more")
    assert not anew()
    for content in ("two more", "three and more", "four"):
        file.write_text(content)
        assert anew()
    (write_tree(tmp_path, {"x": "four"}) / "x").rename(file)
    assert anew()


def test_links_and_small_files_that_may_name_a_checkpoint_are_pointers(tmp_path, scanner):
    write_tree(tmp_path, {"step-1/a": "1", "latest": "step-1", "last": "x" * 5000})
    for link, target in (("last.ckpt", "step-1/a"), ("step-1/b", "a"), ("step-1/data", "/")):
        (tmp_path / link).symlink_to(target)
    assert {change.path: change.pointer for change in scanner.scan(())} == {
        **dict.fromkeys(["step-1/a", "step-1/b", "last"]),
        "latest": Pointer("step-1"),
        "last.ckpt": Pointer("step-1/a", is_link=True),
        "step-1/data": Pointer("/", is_link=True),
    }


def test_old_files_are_not_looked_at_over_and_over(tmp_path, scanner, monkeypatch):
    looks, lstat, counts = [], os.lstat, []
    write_tree(tmp_path, {"run/last.pt": "1"})
    monkeypatch.setattr(os, "lstat", lambda path, **how: looks.append(path) or lstat(path, **how))
    for first, end in ((0, 300), (300, 3000)):
        write_tree(tmp_path, {f"step-{n}/a": "" for n in range(first, end)})
        write_tree(tmp_path, {f"samples/{n}.png": "" for n in range(first, end)})
        at_rest(scanner), at_rest(scanner)
        (tmp_path / "run/last.pt").write_text(str(end))
        looks.clear()
        assert [change.path for change in scanner.scan(())] == ["run/last.pt"]
        counts.append(len(looks))
    assert counts[1] <= counts[0] + 128 < 500


@pytest.mark.parametrize("seed", range(5))
def test_the_changes_add_up_to_the_folder(tmp_path, scanner, seed):
    rng, known = random.Random(seed), {}
    for _ in range(150):
        path, other = (tmp_path.joinpath(*rng.choices("abc", k=rng.randint(1, 3))) for _ in "12")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            rng.choice(
                [
                    lambda: path.write_bytes(bytes(rng.randrange(9999))),  # noqa: B023
                    lambda: path.write_bytes(bytes(rng.randrange(9999))),  # noqa: B023
                    lambda: shutil.rmtree(path) if path.is_dir() else path.unlink(),  # noqa: B023
                    lambda: path.rename(other),  # noqa: B023
                ]
            )()
        except OSError:
            continue
        for change in scanner.scan(()) if rng.random() < 0.5 else ():
            known[change.path] = change.stamp
    time.sleep(0.03)
    known |= {change.path: change.stamp for change in scanner.scan(())}
    files = (path for path in tmp_path.rglob("*") if path.is_file())
    found = {str(path.relative_to(tmp_path)): stamp_of(path.stat()) for path in files}
    assert {path: stamp for path, stamp in known.items() if stamp} == found
