import os

import pytest

from nodestage.system import files


@pytest.mark.parametrize(
    ("uid", "uid_map", "outer"),
    [
        (0, "         0       7800          1\n", 7800),  # enroot's ENROOT_REMAP_ROOT
        (0, "0 7800 1\n1 100000 65536\n", 7800),  # Apptainer's --fakeroot
        (7800, "0 0 4294967295\n", 7800),
        (1000, "0 3211264 65536\n", 1000),  # a pod with `hostUsers: false`
    ],
)
def test_a_user_is_named_by_the_id_outside_the_container(uid, uid_map, outer):
    assert files.outer_uid(uid, uid_map) == outer


def test_a_folder_that_an_earlier_release_made_in_a_container_stays_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "outer_uid", lambda *_: 987654)
    (earlier := tmp_path / f"old-{os.geteuid()}").mkdir()
    assert files.user_folder(tmp_path, "old") == earlier
    assert files.user_folder(tmp_path, "new") == tmp_path / "new-987654"
