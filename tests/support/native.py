"""Stand-ins for a driver or a system call, made with the machine's C compiler."""

import subprocess


def compile_library(path, source):
    command = ["cc", "-shared", "-fPIC", "-o", path, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    return path
