#!/bin/sh
# Lightning needs the same number of devices on every node. So on uneven nodes, run this in front
# of the script: it shows each rank as a node with one GPU.
gpus=${CUDA_VISIBLE_DEVICES:-$(seq -s, 0 "$LOCAL_RANK")}
CUDA_VISIBLE_DEVICES=$(echo "$gpus" | cut -d, -f$((LOCAL_RANK + 1)))
export CUDA_VISIBLE_DEVICES LOCAL_RANK=0 LOCAL_WORLD_SIZE=1
export GROUP_RANK="$RANK" NODE_RANK="$RANK" GROUP_WORLD_SIZE="$WORLD_SIZE"
exec "$@"
