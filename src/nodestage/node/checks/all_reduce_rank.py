"""One rank of `nodestage doctor`'s all-reduce. It is started just as a job's ranks are.

It uses what the job would: MPI under mpirun, and otherwise NCCL or Gloo. With neither mpi4py nor
torch, the ranks sum over plain sockets, which still tests their variables and their port.
"""

from __future__ import annotations

import importlib.util
import json
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta

from nodestage.system.deadline import Deadline

_SIZE_BYTES = 16 << 20

# Each returns its name, and a function that sums an array of this value over all ranks.
Sum = tuple[str, Callable[[float], float]]


def _torch(meeting_s: float) -> Sum:
    import torch
    import torch.distributed as dist

    cuda = os.environ["NODESTAGE_DEVICE"] == "cuda"
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if cuda else "cpu")
    if cuda:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if cuda else "gloo", timeout=timedelta(seconds=meeting_s))

    def add_up(value: float) -> float:
        values = torch.full((_SIZE_BYTES // 4,), value, device=device)
        dist.all_reduce(values)
        return float(values.min()) if values.min() == values.max() else float("nan")

    return str(dist.get_backend()), add_up


def _mpi() -> Sum:
    import array

    mpi = importlib.import_module("mpi4py.MPI")

    def add_up(value: float) -> float:
        values = array.array("f", [value]) * (_SIZE_BYTES // 4)
        mpi.COMM_WORLD.Allreduce(mpi.IN_PLACE, values)
        return float(values[0]) if values[0] == values[-1] else float("nan")

    return "mpi", add_up


def _sockets(rank: int, world: int, meeting_s: float) -> Sum:
    master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    socket.setdefaulttimeout(meeting_s)
    if rank == 0:
        with socket.create_server(("", master[1]), backlog=world) as server:
            peers = [server.accept()[0].makefile("rw") for _ in range(world - 1)]
    else:
        peers = [_dial(master, meeting_s).makefile("rw")]

    def add_up(value: float) -> float:
        total = value + sum(float(peer.readline()) for peer in peers if rank == 0)
        for peer in peers:
            print(total, file=peer, flush=True)
        return total if rank == 0 else float(peers[0].readline())

    return "sockets", add_up


def _dial(master: tuple[str, int], meeting_s: float) -> socket.socket:
    for _ in Deadline(meeting_s).polls():
        try:
            return socket.create_connection(master)
        except ConnectionRefusedError as error:
            refusal = error
    raise refusal


def main(launcher: str, result_file: str, meeting_s: str) -> None:
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if launcher == "mpi" and importlib.util.find_spec("mpi4py"):
        backend, add_up = _mpi()
    elif importlib.util.find_spec("torch"):
        backend, add_up = _torch(float(meeting_s))
    else:
        backend, add_up = _sockets(rank, world, float(meeting_s))
    for _ in range(2):  # the first makes the connections
        began = time.perf_counter()
        if (total := add_up(rank + 1.0)) != world * (world + 1) / 2:
            raise SystemExit(f"The sum over {world} ranks came out as {total}.")
        seconds = time.perf_counter() - began
    if rank == 0:
        size_bytes = 0 if backend == "sockets" else _SIZE_BYTES
        with open(result_file, "w") as file:
            json.dump({"backend": backend, "bytes": size_bytes, "seconds": seconds}, file)
    add_up(0.0)
    if backend in ("nccl", "gloo"):
        importlib.import_module("torch.distributed").destroy_process_group()
