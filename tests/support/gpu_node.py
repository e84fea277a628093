"""What a node with GPUs and RDMA shows: its driver's library, its sysfs, and NCCL's logs."""

from support import write_tree
from support.native import compile_library

# Written to the formats in NCCL's init.cc, transport/net.cc, net_socket.cc and net_ib/init.cc.
NCCL_ON_TCP = """\
n1:71:71 [0] NCCL INFO NET/IB : No device found.
n1:71:71 [0] NCCL INFO NET/IB : Using [RO]; OOB eth0:10.0.0.1<0>
n1:71:71 [0] NCCL INFO NET/Socket : Using [0]eth0:10.0.0.1<0>
n1:71:71 [0] NCCL INFO Using network Socket
n1:71:80 [0] NCCL INFO Channel 00/0 : 1[0] -> 0[0] [receive] via NET/Socket/0
"""
NCCL_ON_INFINIBAND = """\
n1:71:71 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/RoCE [RO]; OOB ib0:10.1.0.1<0>
n1:71:71 [0] NCCL INFO Using network IB
n1:71:80 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM
n1:71:80 [0] NCCL INFO Channel 01/0 : 0[0] -> 9[1] [send] via NET/IB/1(1)/GDRDMA
"""

_DRIVER = """
#include <stdio.h>
int cuInit(int flags) { return %(error)d; }
int cuGetErrorName(int code, const char **name) {
    *name = "CUDA_ERROR_SYSTEM_NOT_READY"; return code != 802;
}
int cuDriverGetVersion(int *version) { *version = %(cuda)d; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int most, int device) {
    return !snprintf(name, most, "%(name)s");
}
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 75 ? %(capability)d / 10 : %(capability)d %% 10;
    return attribute != 75 && attribute != 76;
}
int cuDeviceGetPCIBusId(char *id, int most, int device) {
    return !snprintf(id, most, device ? "0000:AF:00.0" : "0000:3B:00.0");
}"""


def write_driver(folder, name, capability, cuda, error=0):
    """A libcuda with two GPUs, and with the signatures of cuda.h. Returns its folder."""
    values = {"name": name, "capability": capability, "cuda": cuda, "error": error}
    return compile_library(folder / "libcuda.so.1", _DRIVER % values).parent


def write_torch(site, version="2.14.1+cu130", cuda="13.0", hip=None):
    """The files by which a torch's build is known. It cannot be used."""
    facts = f"__version__ = {version!r}\ncuda: Optional[str] = {cuda!r}\nhip = {hip!r}\n"
    library = b"\x7fELF\0sm_75 sm_80 sm_86 sm_90 sm_100 sm_120\0"
    files = {"__init__.py": "", "version.py": facts, "lib/libtorch_python.so": library}
    return write_tree(site / "torch", files).parent


def write_sysfs(root, numa_nodes, cpu_lists):
    """`numa_nodes` has each PCI device's, and `cpu_lists` each NUMA node's CPUs."""
    files = {f"bus/pci/devices/{pci}/numa_node": f"{n}\n" for pci, n in numa_nodes.items()}
    files |= {f"devices/system/node/node{n}/cpulist": f"{c}\n" for n, c in enumerate(cpu_lists)}
    for device, state in (("mlx5_0", "4: ACTIVE"), ("mlx5_1", "1: DOWN")):
        files[f"class/infiniband/{device}/ports/1/state"] = f"{state}\n"
        files[f"class/infiniband/{device}/ports/1/link_layer"] = "InfiniBand\n"
    return write_tree(root / "sys", files).parent
