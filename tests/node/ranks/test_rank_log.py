"""A rank's log, from the node's disk to `output`."""

from types import SimpleNamespace

import fsspec
import pytest

from nodestage.node.attempt.log_uploader import LogUploader
from nodestage.node.ranks.rank_log import RankLog
from nodestage.node.ranks.workspace import Workspace
from nodestage.output.folder import Output
from nodestage.protocol.job import Location
from nodestage.stores import segments
from support import read_tree, wait_for

PATH = "logs/0001/rank-0.log"


class Logging:
    def __init__(self, folder, url, short=False):
        self.workspace = Workspace(folder / "run", "job", 1)
        self.log = RankLog(self.workspace.logs / "rank-0.log", lambda: short, 0.01, 1)
        self.output, self.notices, self.printed = Output(Location(url)), [], b""
        journal = SimpleNamespace(notice=lambda text, warning: self.notices.append(text))
        self.uploader = LogUploader(self.workspace, [self.log], self.output, 1, journal)

    def print(self, size_bytes):
        line = f"{len(self.printed)}".ljust(size_bytes - 1).encode() + b"\n"
        self.printed += line
        self.log.write(line)

    def is_stored_whole(self):
        return b"".join(self.output.rank_logs(1)[0].chunks()) == self.printed


@pytest.fixture(params=["path", "store that cannot append"])
def url(request, tmp_path):
    yield str(tmp_path / "out") if request.param == "path" else "memory://logs-test/out"
    fsspec.filesystem("memory").store.clear()


def test_uploaded_lines_leave_the_node_and_end_as_one_file(tmp_path, url):
    run, sent = Logging(tmp_path, url), []
    put = run.output.store.put
    run.output.store.put = lambda path, file: (sent.append(file.stat().st_size), put(path, file))
    for size_bytes in (10, 10, *[1_500_000] * 10, 10, 10):
        run.print(size_bytes)
        run.uploader.upload()
        assert run.is_stored_whole()
        assert sum(map(len, read_tree(run.workspace.logs).values())) <= 20
    assert sum(sent) < 1.01 * len(run.printed)
    run.print(10)
    run.log.close()
    run.uploader.upload(last=True)
    assert (run.output.names("logs/0001"), run.notices) == (["rank-0.log"], [])
    assert run.is_stored_whole()


def test_a_slow_log_is_sent_about_once_and_read_from_any_line_even_as_it_is_joined(tmp_path, url):
    run, sent = Logging(tmp_path, url), []
    put = run.output.store.put
    run.output.store.put = lambda path, file: (sent.append(file.stat().st_size), put(path, file))
    for _ in range(20):
        run.print(40_000)
        run.uploader.upload()
    assert sum(sent) <= len(run.printed) and all(sent)
    log, lines = run.output.rank_logs(1)[0], run.printed.splitlines(keepends=True)
    run.print(10)
    run.uploader.upload(last=True)
    for count in (0, 1, 2, 20, 21):
        tail = b"".join(log.chunks(log.start_of_last_lines(count)))
        assert tail == b"".join(lines[::-1][:count][::-1])


def test_segments_that_are_sent_again_after_a_kill_are_read_once(tmp_path, url):
    run = Logging(tmp_path, url)
    for _ in range(3):
        run.print(1_500_000)
        run.log.segments()
    first, *later = sorted(run.workspace.logs.iterdir())
    for segment in (first, *later):
        segments.put(run.output.store, "logs/0001", segment)
    assert segments.join(run.output.store, PATH, tmp_path)
    for segment in later:
        run.output.store.put(f"logs/0001/{segment.name}", segment)
    assert run.is_stored_whole()


def test_with_output_down_a_short_disk_gets_no_more_lines_and_the_gap_is_marked(tmp_path):
    run = Logging(tmp_path, str(tmp_path / "out"), short=True)
    (tmp_path / "out").write_text("down")
    for _ in range(10):
        run.print(1 << 20)
    assert run.uploader.is_due
    run.uploader.upload()
    assert not run.uploader.is_due and run.log.held_bytes == 4 << 20
    (tmp_path / "out").unlink()
    run.uploader.upload()
    run.log.write(b"the end\n")
    run.uploader.upload(last=True)
    tail = (tmp_path / "out" / PATH).read_bytes()[4 << 20 :]
    assert tail == b"[6.0 MiB left out: the node's disk was short of room]\nthe end\n"
    assert "the logs lack 6.0 MiB" in run.notices[-1]


@pytest.mark.services
@pytest.mark.usefixtures("api")
def test_a_long_log_in_a_bucket_is_shown_whole_as_it_grows_and_ends_as_one_file(project, s3):
    project.script(
        """
        for number in range(1200):
            print(f"{number:04d}" * 12_500)
        until((notes / "go").exists)
        """
    ).set(output="s3://bucket/long-log", output_options=s3.options)
    lines = [f"{number:04d}" * 12_500 for number in range(1200)]
    run = project.start("run", "job.yaml")
    wait_for(lambda: len(s3.keys("long-log/logs")) > 1, 300, "a second segment")
    shown = [line["text"] for line in project.cli("logs", "job.yaml", "--attempt=1")[1]["lines"]]
    first_bytes = s3.store.head(f"long-log/{PATH}")["size"]
    agrees = shown == lines[: len(shown)]
    assert agrees and sum(map(len, shown)) > first_bytes
    (project.notes / "go").touch()
    assert project.finish(run)[0] == 0
    assert [key for key in s3.keys("long-log/logs") if "rank" in key] == ["0001/rank-0.log"]
    stored = bytes(s3.store.get(f"long-log/{PATH}").bytes()).decode()
    is_whole = stored.splitlines() == lines
    assert is_whole
