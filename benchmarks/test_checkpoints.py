"""What a save and a resume cost after many checkpoints, beside what they cost after a few."""

import json
import time

import pytest

from nodestage.node.checkpoints import claim
from nodestage.output.folder import Output
from nodestage.protocol.job import Location

pytestmark = pytest.mark.timeout(3600)

# It begins with the old checkpoints in its folder, and times each of nine more until its commit.
SCRIPT = """
    def save(step):
        (checkpoints / f"step-{step}").mkdir()
        (checkpoints / f"step-{step}/weights").write_text(f"{step:06d}")
    def await_commit(step):
        until((output / f"checkpoints/0001-{step:06d}.json").exists)
    old, seconds = int(sys.argv[1]), []
    for step in range(1, old + 1):
        save(step)
        if step > 8:
            await_commit(step - 8)
    await_commit(old)
    for step in range(old + 1, old + 10):
        time.sleep(1)
        began = time.monotonic()
        save(step), await_commit(step)
        seconds.append(time.monotonic() - began)
    agent = Path(f"/proc/{os.getppid()}/stat")
    def cpu_s():
        return sum(map(int, agent.read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")
    before = cpu_s()
    time.sleep(10)
    (notes / "figures").write_text(json.dumps([sorted(seconds)[4], (cpu_s() - before) / 10]))
"""


@pytest.mark.parametrize("old", [50, 2000])
def test_cost_after_old_checkpoints(project, figures, old):
    assert project.script(SCRIPT, str(old)).attempt().status == "completed"
    commit_s, cores = json.loads((project.notes / "figures").read_text())
    figures.note("save_to_commit_s", commit_s)
    figures.note("idle_agent_cores", cores)

    output, reads = Output(Location(str(project.output))), []
    get = output.store.get

    def counted(path):
        reads.append(path)
        return get(path)

    output.store.get, began = counted, time.perf_counter()
    commits = claim.read_history(output, None).commits
    figures.note("resume_s", time.perf_counter() - began)
    figures.note("resume_reads", len(reads))
    assert commits[-1].name == f"step-{old + 9}"
