"""Whether NCCL will use a node's RDMA network, and whether it did. It does no IO."""

from __future__ import annotations

import re
from collections.abc import Mapping

from nodestage.protocol.checks import Check
from nodestage.system.rdma import Rdma
from nodestage.system.units import format_size

_LEAST_LOCKABLE_BYTES = 1 << 30
_NCCL_S_OWN_LAYERS = ("InfiniBand", "Ethernet")
_MOST_WARNINGS = 3
_TO_ACCEPT = "To accept TCP, set `NCCL_NET: Socket` in `train.env`."


def wants_tcp(env: Mapping[str, str]) -> bool:
    return env.get("NCCL_NET", "").lower() == "socket"


def judge_rdma(rdma: Rdma, settings: Mapping[str, str]) -> Check:
    """Foresee, with no GPU at work, what would keep NCCL off the ports. `settings` are NCCL's."""
    if not rdma.ports:
        return Check("rdma", True, "no RDMA port is up")
    if obstacle := _obstacle(rdma, settings):
        problem = f"NCCL will use TCP, though this node has RDMA ({_ports(rdma)})"
        return Check.caution("rdma", f"{problem}. {obstacle} {_TO_ACCEPT}")
    return Check("rdma", True, _ports(rdma))


def judge_memlock(lockable_bytes: int | None, rdma: Rdma) -> Check:
    if lockable_bytes is None:
        return Check("memlock", True, "no limit")
    limit = format_size(lockable_bytes)
    if not rdma.ports:
        return Check("memlock", True, f"{limit}, which matters only with RDMA")
    if lockable_bytes >= _LEAST_LOCKABLE_BYTES:
        return Check("memlock", True, limit)
    return Check.caution(
        "memlock",
        f"a rank may lock only {limit} of memory (`ulimit -Hl`), so RDMA may fail in ibv_reg_mr or "
        "ibv_create_qp. Have it made unlimited: memlock in limits.conf, LimitMEMLOCK for slurmd or "
        "containerd, or `--ulimit memlock=-1` for Docker.",
    )


def judge_transport(log: str, rdma: Rdma, settings: Mapping[str, str]) -> Check | None:
    """Name what NCCL used between nodes, from this node's ranks' logs. None if it did not run."""
    if not (loaded := re.findall(r"NCCL INFO Using network (.+)", log)):
        return None
    links = re.findall(r"\] via NET/([^/\n]+)/\d+(.*)", log)
    if not links:
        return Check("nccl", True, f"no network was needed; it would be {loaded[0].strip()}")
    names = sorted({name for name, _ in links})
    if "Socket" not in names:
        direct = "with" if any("GDRDMA" in rest for _, rest in links) else "without"
        devices = _listed(log, "IB") if names == ["IB"] else ""
        return Check("nccl", True, f"{' and '.join(names)}{devices}, {direct} GPUDirect RDMA")
    found = f"TCP{_listed(log, 'Socket')}"
    if not rdma.ports:
        return Check("nccl", True, found)
    if not (remedy := _obstacle(rdma, settings)):
        remedy = (
            "Check NCCL_IB_HCA, and that rdma-core has the card's driver (ibverbs-providers)."
            if set(rdma.ports.values()) & set(_NCCL_S_OWN_LAYERS)
            else "This fabric needs a plugin for NCCL on LD_LIBRARY_PATH: aws-ofi-nccl for EFA."
        )
    problem = f"NCCL used {found}, though this node has RDMA ({_ports(rdma)})"
    return Check.caution("nccl", f"{problem}. {remedy} {_TO_ACCEPT}")


def warnings_in(log: str) -> list[str]:
    """Return the first few different warnings in NCCL's log."""
    return list(dict.fromkeys(re.findall(r"NCCL WARN .*", log)))[:_MOST_WARNINGS]


def _obstacle(rdma: Rdma, settings: Mapping[str, str]) -> str | None:
    # NCCL_IB_DISABLE turns off only NCCL's own transport, which EFA's ports never use.
    only_own = set(rdma.ports.values()) <= set(_NCCL_S_OWN_LAYERS)
    disabled = only_own and settings.get("NCCL_IB_DISABLE", "0") not in ("", "0")
    network = settings.get("NCCL_NET", "")
    if wants_tcp(settings) or (disabled and not network):
        name = "NCCL_NET" if network else "NCCL_IB_DISABLE"
        return (
            f"{name} is {settings[name]}: look for it in `train.env`, the node's environment, "
            "~/.nccl.conf and /etc/nccl.conf."
        )
    if not rdma.may_open:
        return (
            "The job cannot open /dev/infiniband: give its container those devices, on Kubernetes "
            "by asking for the cluster's RDMA resource."
        )
    if not rdma.has_verbs:
        return "libibverbs.so.1 is missing: install rdma-core where the ranks run."
    return None


def _ports(rdma: Rdma) -> str:
    more = f" and {len(rdma.ports) - 2} more" if len(rdma.ports) > 2 else ""
    return ", ".join(list(rdma.ports)[:2]) + more


def _listed(log: str, network: str) -> str:
    """Return the devices of a line like `NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/IB`."""
    line = re.search(rf"NET/{network} : Using(.*)", log)
    devices = dict.fromkeys(re.findall(r"\[\d+\]([^:\s]+)", line[1]) if line else [])
    return f" on {', '.join(devices)}" if devices else ""
