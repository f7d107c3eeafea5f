import platform
import subprocess
import sys

import pytest

# In a new process, whose heap no other test has shaped.
PROGRAM = """
import os
from dg_keras.backend.allocator import keeping_freed_memory

def megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20

before = megabytes()
with keeping_freed_memory():
    with keeping_freed_memory():
        blocks = [b"x" * (10 << 20) for _ in range(20)]
        del blocks
    print(megabytes() - before)
print(megabytes() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_freed_memory_is_kept_until_the_outermost_block_ends():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, check=True)
    inside, after = map(int, done.stdout.split())
    assert inside > 190 and after < 10
