import signal

import pytest

from nodestage.cli import main
from nodestage.cli.bench import summary
from nodestage.control.bench.results import BenchResult
from nodestage.protocol.codec import decode
from support import read_tree, wait_for, write_tree

SMALL = ["--workload", "cosmoflow", "--size", "9MB", "--step-time", "100ms"]


def test_uneven_nodes_are_measured_and_nothing_is_left(project, web):
    source = write_tree(project.folder / "source", {f"{n}.jpg": "x" * 1000 for n in range(20)})
    write_tree(source, {"left-out.txt": "x" * 999})
    project.dataset(source, exclude=["*.txt"]).set(cluster={"nodes": "a:1"}).stage()
    web.files["f"] = bytes(300_000)
    project.dataset(f"{web.url}/f", "remote").set(cluster={"nodes": "a:5,b:4"})
    before = read_tree(source), project.cache_entries()
    flags = [*SMALL, "--duration", "1s", "--checkpoint-size", "9MB", "--read-threads", "1"]
    code, result = project.cli("bench", "job.yaml", *flags)

    assert (code, [node["ranks"] for node in result["nodes"]]) == (0, [5, 4])
    (found,) = result["workloads"]
    assert [node["data_bytes"] for node in found["nodes"]] == [3 * 2_828_486] * 2
    assert found["meets"] == (found["utilisation"] >= 0.7) and found["nodes"][1]["steps"] > 1
    assert found["samples_per_s"] == pytest.approx(found["utilisation"] * 9 / 0.1)
    assert found["page_cache_can_hold"] and "--direct" in result["warnings"][0]
    local, remote = result["datasets"]
    assert [node["bytes"] for node in local["source"]["nodes"]] == [10_000, 10_000]
    staged = [(node["cached"], node["bytes"]) for node in local["staged"]["nodes"]]
    assert staged == [(True, 20_000), (False, 10_000)]
    assert remote["source"]["bytes"] == remote["staged"]["bytes"] == web.sent_bytes
    assert [part["bytes"] for part in result["checkpoint"].values()] == [9_000_000] * 2
    assert summary(decode(BenchResult, result)).endswith("It is not an MLPerf result.")
    assert (read_tree(source), project.cache_entries()) == before and project.leftovers() == []


def test_ctrl_c_removes_the_files(project):
    process = project.start("bench", "job.yaml", *SMALL, "--duration", "5m", "--direct")
    wait_for(lambda: "feeding" in process.log.read_text(), 60, "the emulation")
    assert list(project.scratch.glob("*/*/runs/*/bench/cosmoflow-0"))
    process.send_signal(signal.SIGINT)
    assert project.finish(process) == (1, {"status": "cancelled"})
    assert project.leftovers() == []


def test_too_large_a_size_is_refused_with_the_free_space(project):
    code, result = project.cli("bench", "job.yaml", "--size", "900PB")
    assert code == 1 and "is free. Lower --size" in result["error"]
    assert project.leftovers() == []


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--read-threads=0", "give 1 to 256"),
        ("--read-threads=many", "not a whole number"),
        ("--size=big", "write it like 500GiB"),
        ("--step-time=323", "give 1ms to 60s"),
    ],
)
def test_a_bad_flag_is_a_usage_error(flag, said, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "job.yaml", flag])
    assert said in capsys.readouterr().err
