"""What the whole process holds, beyond its tensors."""

import platform
import subprocess
import sys

import pytest

SET_UP_THEN_GROW = """
import resource, numpy as np
from microdl._kernels.cpu import empty

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

pieces = [np.ones(100_000, np.uint8) for _ in range(1000)]
kept = pieces[::100] + pieces[-1:]  # so that malloc cannot just lower the top of its heap
del pieces
before = resident()
untouched = empty((2**27,), np.uint8)
assert before - resident() > 80_000_000
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks GNU's malloc")
def test_pages_that_set_up_left_behind_go_back_when_the_pool_grows():
    subprocess.run([sys.executable, "-c", SET_UP_THEN_GROW], check=True, timeout=120)
