"""What differs between Triton's releases. Gluon's renamed functions are in `hopper/compat.py`."""

import re

import triton


def release(version: str) -> tuple[int, ...]:
    """The major and minor number, as (3, 8) for "3.8.0+git1234"; () if there are none."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


RELEASE = release(triton.__version__)

# A kernel's cache key depends on what was compiled before it. See `moe.runtime.hashing`.
KEYS_DEPEND_ON_ORDER = RELEASE < (3, 8)
# The releases whose launcher in C `moe.runtime.starter` calls. Others keep Triton's wrappers.
LAUNCHER_IS_KNOWN = RELEASE in ((3, 6), (3, 8), (3, 9))
# One launcher serves all kernels and takes their arguments as a tuple. 3.6 builds one for each.
LAUNCHER_IS_SHARED = RELEASE > (3, 6)
