import pytest

from nodestage.node.ranks.numa import choose_cpus, cpus_near, format_cpus
from support import write_tree
from support.gpu_node import write_sysfs

# Two sockets of two NUMA nodes, each of 8 cores with two threads.
NODES = ["0-7,32-39", "8-15,40-47", "16-23,48-55", "24-31,56-63"]
SOCKETS = ["0-15,32-47", "16-31,48-63"]
ALL = range(64)


@pytest.mark.parametrize(
    ("gpus_on", "allowed", "usable", "expected"),
    [
        ([3, 2, 1, 0], ALL, 64, NODES[::-1]),
        ([1, 1, 3, 3], ALL, 64, [SOCKETS[0]] * 2 + [SOCKETS[1]] * 2),  # or half would be idle
        ([0, 3], [0, 1, 24, 25], 4, ["0-1", "24-25"]),  # within what the job has
        ([0, 3], range(1, 64), 63, ["1-15,32-47", SOCKETS[1]]),  # the site keeps a core
        ([1], ALL, 8, [NODES[1]]),  # a pod with a quota
        ([1], ALL, 64, None),
        ([0, 0, 0, 3], ALL, 64, None),
        ([0, 3], range(8), 8, None),  # the scheduler gave no CPU near one GPU
        ([0, 0], range(8), 8, None),  # they are near already
        ([0, -1], ALL, 8, None),
    ],
)
def test_ranks_are_bound_as_near_as_costs_them_no_cpus(
    tmp_path, gpus_on, allowed, usable, expected
):
    gpus = {f"0000:{n:02x}:00.0": node for n, node in enumerate(gpus_on)}
    sysfs = write_sysfs(tmp_path, gpus, NODES) / "sys"
    sockets = {f"cpu{8 * n}/topology/core_siblings_list": SOCKETS[n // 2] for n in range(4)}
    write_tree(sysfs / "devices/system/cpu", sockets)
    chosen = choose_cpus([cpus_near(pci, sysfs) for pci in gpus], allowed, usable)
    assert (chosen and list(map(format_cpus, chosen))) == expected
