import contextlib
import functools

import pytest

from tests.transport.links import nccl_stand_in
from tests.transport.links.ends import Pair


@pytest.fixture
def make_pair(monkeypatch):
    """Makes a `Pair`, with NCCL's stand-in in place. A test fails if torch's watchdog would have ended it,
    or if NCCL's calls overlap."""
    nccl_stand_in.install(functools.partial(monkeypatch.setattr, raising=False))
    nccl_stand_in.TEARDOWNS.clear()
    nccl_stand_in.OVERLAPS.clear()
    with contextlib.ExitStack() as stack:
        yield functools.partial(Pair, stack)
    assert not nccl_stand_in.TEARDOWNS and not nccl_stand_in.OVERLAPS
