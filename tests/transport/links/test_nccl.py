"""What is special to NCCL, over its stand-in. `test_contract.py` has the rest."""

import os

from tests.transport.links.nccl_stand_in import getenv


def test_the_users_own_groups_keep_their_error_handling(make_pair, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    monkeypatch.delenv("TORCH_NCCL_BLOCKING_WAIT", raising=False)
    before = dict(os.environ)
    make_pair("nccl").open()
    assert getenv("TORCH_NCCL_ASYNC_ERROR_HANDLING") == "1" and not getenv("TORCH_NCCL_BLOCKING_WAIT")
    assert dict(os.environ) == before
