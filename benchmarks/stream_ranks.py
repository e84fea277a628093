"""One loop over streamed shards, fed by nodestage, MosaicML Streaming or litdata.

`stream_ranks.py TOOL FOLDER` converts the tars in FOLDER/tar for a peer. With no arguments it is
a rank. Every tool shuffles the shards and the samples within each, in two DataLoader workers.
"""

import json
import os
import random
import sys
import tarfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

PER_SHARD = 10  # samples, and in a rank's batch


def samples_in(path):
    with tarfile.open(path) as tar:
        members = (member for member in tar if member.name.endswith(".jpg"))
        return [{"id": int(m.name[:-4]), "image": tar.extractfile(m).read()} for m in members]


def convert(tool, folder):
    tars = sorted(Path(folder, "tar").iterdir())
    if tool == "mosaic":
        from streaming import MDSWriter

        columns, size = {"id": "int", "image": "bytes"}, tars[0].stat().st_size
        with MDSWriter(out=f"{folder}/{tool}", columns=columns, size_limit=size) as writer:
            for sample in (sample for tar in tars for sample in samples_in(tar)):
                writer.write(sample)
    else:
        import litdata

        litdata.optimize(each_in, tars, f"{folder}/{tool}", chunk_size=PER_SHARD, num_workers=1)


def each_in(path):
    yield from samples_in(path)


class Tars(IterableDataset):
    epoch = 0

    def __iter__(self):
        import nodestage

        for path in nodestage.shards("data", self.epoch):
            yield from random.sample(samples := samples_in(path), len(samples))


def loader_for(tool, url, cache, limit_bytes):
    if tool == "nodestage":
        return DataLoader(Tars(), PER_SHARD, num_workers=2)
    if tool == "mosaic":
        from streaming import StreamingDataset

        keys = {"shuffle": True, "shuffle_algo": "py1s", "batch_size": PER_SHARD}
        keys["num_canonical_nodes"] = dist.get_world_size()  # its default mixes 64 shards a node
        dataset = StreamingDataset(remote=url, local=cache, cache_limit=limit_bytes, **keys)
        return DataLoader(dataset, PER_SHARD, num_workers=2)
    import litdata

    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    os.environ.update(NNODES=os.environ["WORLD_SIZE"], GLOBAL_RANK=os.environ["RANK"])
    keys = {"cache_dir": cache, "shuffle": True, "max_cache_size": limit_bytes or "100GB"}
    return litdata.StreamingDataLoader(
        litdata.StreamingDataset(url, **keys), batch_size=PER_SHARD, num_workers=2
    )


def train(tool, url, caches, limit_bytes, epochs, step_s, notes):
    """With no `epochs` it ends after the first step."""
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    if not epochs:  # by default litdata begins many chunks at once, which delays the first
        os.environ["LITDATA_ASYNC_CHUNK_PREFETCH"] = "0"
    __import__({"mosaic": "streaming"}.get(tool, tool))
    dist.barrier()
    log = open(f"{notes}/rank-{rank}", "w", buffering=1)  # noqa: SIM115
    print(json.dumps(["loaded", time.time()]), file=log)
    loader = loader_for(tool, url, f"{caches}/{os.environ['NODESTAGE_NODE']}/peer", limit_bytes)
    for epoch in range(epochs or 1):
        if tool == "nodestage":
            loader.dataset.epoch = epoch
        for batch in loader:
            dist.all_reduce(torch.zeros(1))
            print(json.dumps(["step", time.time(), epoch, batch["id"].tolist()]), file=log)
            if not epochs:
                os._exit(0)
            time.sleep(step_s)
    dist.barrier()


if __name__ == "__main__":
    convert(*sys.argv[1:]) if sys.argv[1:] else train(**json.loads(os.environ["SETTINGS"]))
