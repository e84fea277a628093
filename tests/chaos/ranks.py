"""The job that most trials run: data-parallel training in miniature, with no torch to import.

Each step, every rank digests its share of a batch, and all sum their digests into new weights. So
the final weights depend on every staged byte, on every rank's part of a restored checkpoint, and
on no step being skipped or done twice. On a stream, each step is an epoch of `nodestage.shards`.
"""

import hashlib
import os
import socket
import sys
import time
import zlib

STEPS, SAVE_EVERY, STEP_S = 24, 4, 0.2
LATE_S = 1.2  # in every other save, the first included, one rank outwaits `checkpoint_settle`
_SIZE = 32


def digest(*parts):
    return hashlib.sha256(b"\0".join(parts)).digest()


def total(values):
    return (sum(int.from_bytes(value, "big") for value in values) % 2**256).to_bytes(_SIZE, "big")


def batch(paths, step):
    return sorted(path for path in paths if zlib.crc32(path.encode()) % STEPS == step)


def unbroken_weights(files, world, streams=False):
    weights, own = bytes(_SIZE), [b"%d" % rank for rank in range(world)]
    for step in range(STEPS):
        own = [digest(state, weights) for state in own]
        paths = files if streams else batch(files, step)
        weights = total(own + [digest(weights, path.encode(), files[path]) for path in paths])
    return weights


def _meet(rank, world):
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if rank == 0:
        server = socket.create_server(address)
        return [server.accept()[0] for _ in range(world - 1)]
    while True:
        try:
            return [socket.create_connection(address)]
        except ConnectionRefusedError:
            time.sleep(0.1)


def _receive(peer):
    if len(value := peer.recv(_SIZE, socket.MSG_WAITALL)) < _SIZE:
        raise ConnectionError("a peer has gone")
    return value


def _all_reduce(rank, peers, value):
    if rank == 0:
        value = total([value, *map(_receive, peers)])
    for peer in peers:
        peer.sendall(value)
    return value if rank == 0 else _receive(peers[0])


def _read(path):
    with open(path, "rb") as file:
        return file.read()


def _streamed(data, step):
    import nodestage

    return (("/".join(file.parts[-2:]), file.read_bytes()) for file in nodestage.shards(data, step))


def _note(text):
    host, port = os.environ["CHAOS_NOTES"].split(":")
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.sendto(text.encode(), (host, int(port)))


def main(data, checkpoints, resume):
    env = os.environ
    rank, world = int(env["RANK"]), int(env["WORLD_SIZE"])
    local = "LOCAL_" if "NODESTAGE_SHARE_DATA" in env else ""
    turn, turns = int(env[f"{local}RANK"]), int(env[f"{local}WORLD_SIZE"])
    paths = [f"{at}/{name}"[len(data) + 1 :] for at, _, names in os.walk(data) for name in names]
    first, weights, own = 0, bytes(_SIZE), b"%d" % rank
    if resume:
        first, saved = int(resume.rpartition("-")[2]), _read(f"{resume}/rank-{rank}")
        weights, own = saved[:_SIZE], saved[_SIZE:]
    print(f"the token is {env['API_TOKEN']}")
    peers = _meet(rank, world)
    if rank == 0:
        _note(f"from {first}")
    for step in range(first, STEPS):
        time.sleep(STEP_S)
        own, mine = digest(own, weights), batch(paths, step)[turn::turns]
        staged = ((path, _read(f"{data}/{path}")) for path in mine)
        files = _streamed(data, step) if "CHAOS_STREAMS" in env else staged
        values = [digest(weights, path.encode(), content) for path, content in files]
        weights = _all_reduce(rank, peers, total([own, *values]))
        if (step + 1) % SAVE_EVERY == 0:
            save = (step + 1) // SAVE_EVERY
            time.sleep(LATE_S if save % 2 and rank == (world - save) % world else rank * 0.05)
            os.makedirs(folder := f"{checkpoints}/step-{step + 1}", exist_ok=True)
            with open(f"{folder}/rank-{rank}", "wb") as file:
                file.write(weights + own)
            print(f"saved step {step + 1}")
        if rank == 0:
            _note(f"step {step + 1}")


if __name__ == "__main__":
    main(*sys.argv[1:])
