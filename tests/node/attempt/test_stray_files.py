"""Files that a script writes in its working directory."""

import pytest

from support import wait_for, write_tree


@pytest.mark.usefixtures("api")
def test_they_are_named_while_the_script_runs_and_again_as_they_go(project):
    project.dataset(write_tree(project.folder / "source", {"f": bytes(5000)})).script(
        """
        import helper
        os.symlink(env["NODESTAGE_DATA_DATA"], "data")
        for folder in ("__pycache__", ".cache", "out/deep"):
            os.makedirs(folder, exist_ok=True)
            Path(folder, "x").write_bytes(bytes(2048))
        Path("empty").touch()
        until((notes / "go").exists)
        Path("settings").write_bytes(bytes(1024))
        for number in range(5):
            Path(f"small-{number}").write_bytes(bytes(5 - number))
        """
    )
    write_tree(project.folder, {"code/helper.py": "x = 1", "code/settings": "shipped"})
    run = project.start("run", "job.yaml")

    def said():
        return " ".join(run.log.read_text().split())

    wait_for(lambda: "which is not kept: out/ (2.0 KiB). To keep" in said(), 200, "the warning")
    (project.notes / "go").touch()
    assert project.finish(run)[0] == 0
    names = "out/, settings, small-0, small-1, small-2 and 2 more (3.0 KiB)"
    assert f"discarding what the script wrote in its working directory: {names}" in said()
    assert said().count("working directory") == 2
