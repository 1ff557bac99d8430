import os

import pytest
import torch

from distcollect.util import memory

LARGE = 1 << 20


def test_a_block_is_reused_only_once_every_view_of_it_is_gone():
    recycler = memory.Recycler()
    block = recycler.take(LARGE)
    address, view = block.ctypes.data, torch.from_numpy(block[5:])[::2]
    del block
    other = recycler.take(LARGE)
    assert other.ctypes.data != address
    del view
    assert recycler.take(LARGE // 4).ctypes.data != address, "most of it would go to waste"
    assert recycler.take(LARGE + 100).ctypes.data == address


def test_shared_memory_that_does_not_fit_is_an_error():
    space = os.statvfs(memory.SHM_DIR)
    with pytest.raises(MemoryError, match="/dev/shm .* has no room"):
        memory.Segment(space.f_blocks * space.f_frsize + 4096)


def test_arrays_that_grow_leave_no_block_of_each_size_behind():
    recycler = memory.Recycler(keep=16)
    for step in range(12):
        recycler.take(int(1e6 * 1.3**step))
    assert len(recycler._free) == 1
