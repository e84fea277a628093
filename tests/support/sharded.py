"""A job in which each rank saves a shard of its own, and stops at two steps for a fault."""

import hashlib
import os
import signal

from support import wait_for

STEPS = 6
# It needs `tell(name)` and `told(name)`. The argument is how often a shard repeats its state.
BODY = f"""
    import hashlib
    first, state = 0, b"%d" % rank
    if resume:
        first = int(resume.rpartition("-")[2])
        state = Path(resume, f"rank-{{rank}}").read_bytes()[:32]
        tell(f"resumed-{{first}}-with-{{len(os.listdir(resume))}}")
    for step in range(first + 1, {STEPS} + 1):
        state = hashlib.sha256(state).digest()
        (folder := checkpoints / f"step-{{step}}").mkdir(exist_ok=True)
        (folder / f"rank-{{rank}}").write_bytes(state * int(sys.argv[1]))
        if step in (2, 4):
            tell(f"at-{{step}}-{{rank}}")
            until(lambda: told(f"go-{{step}}") or told("go"))
"""
LOCAL = "\n    tell, told = (lambda n: (notes / n).touch()), lambda n: (notes / n).exists()" + BODY
ON_A_LAB = "\n    tell = told = note" + BODY


def unbroken_state(rank):
    state = b"%d" % rank
    for _ in range(STEPS):
        state = hashlib.sha256(state).digest()
    return state


def survive_a_lost_node_and_then_a_crash_with_no_flow(job, lab, lose_a_node, cluster):
    """`lose_a_node` is given the host to take."""

    def wait_until_replicated(step):
        def found():
            assert flow.poll() is None, flow.log.read_text()
            is_there = all(("GET", f"at-{step}-{rank}") in job.web.requests for rank in (0, 1))
            status = job.cli("status", "job.yaml")[1] if is_there else {"on_nodes": []}
            copies = {each["name"]: each["copies"] for each in status["on_nodes"]}
            return copies.get(f"step-{step}") == 2 and [node["name"] for node in status["nodes"]]

        return wait_for(found, 300, flow.log.read_text)

    job.tidy = False  # the dead node's folders wait for the next run there
    job.set(cluster={"nodes": 2, **cluster})
    tiers = {"checkpoint_replicas": 2, "upload_every": "1h", "checkpoint_settle": 1}
    flow = job.script(ON_A_LAB, "1000", restarts=2, **tiers).start("run", "job.yaml")
    kept, lost = wait_until_replicated(2)
    assert job.commits() == []
    lose_a_node(lost)
    hosts = wait_until_replicated(4)
    assert kept in hosts and lost not in hosts and f"{lost}: the node" in flow.log.read_text()
    os.killpg(flow.pid, signal.SIGKILL)
    lab.kill(hosts[1], b"run.py")
    wait_for(lambda: "0003.result.json" in job.s3.keys(f"{job.prefix}/out/records"), 120)
    assert job.cli("cancel", "job.yaml")[0] == 0  # or its agents would stay for another 20 s

    resumes = {path for _, path in job.web.requests if path.startswith("resumed")}
    assert resumes == {"resumed-2-with-2", "resumed-4-with-2"}
    assert '"completed"' in job.stored("records/0003.result.json")
    last = f"{job.prefix}/out/checkpoints/{job.commits()[-1]['id']}/step-{STEPS}"
    for rank in (0, 1):
        assert bytes(job.s3.store.get(f"{last}/rank-{rank}").bytes())[:32] == unbroken_state(rank)
