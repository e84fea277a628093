"""The operating system: files, processes, disks, GPUs, threads and deadlines."""
