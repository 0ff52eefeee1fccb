"""Settings for a process that is ours alone. The library calls leave the user's process as it is."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def tune_process() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if platform.libc_ver()[0] == "glibc":
        # By default each large activation is mapped afresh, and page faults take half of a CPU step.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
