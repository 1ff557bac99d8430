import shutil

import torch
from tensordict import TensorDict

from distcollect import cli
from tests.helpers import ROOT, values


def forms(batch):
    return {key: (value.shape, value.dtype) for key, value in batch.items(True, True)}


def test_a_released_versions_batch_opens_and_matches_todays():
    """The fixture is from `distcollect run CartPole-v1 --nodes 1 --total-frames 24 --frames-per-batch 24 --out`."""
    shutil.copytree(ROOT / "tests/fixtures/batches-v1", "old")  # a memory map could write to it
    old = TensorDict.load_memmap("old/batch-000000").to_tensordict()
    assert old.shape == (24,) and values(old, "next", "reward") == [1] * 24
    goes_on = ~old["next", "done"][:-1, 0]
    assert torch.equal(old["next", "observation"][:-1][goes_on], old["observation"][1:][goes_on])
    # CartPole moves the cart by its velocity times 0.02 s.
    position, velocity = old["observation"][:, 0], old["observation"][:, 1]
    assert velocity.any() and torch.allclose(old["next", "observation"][:, 0], position + 0.02 * velocity, atol=1e-6)

    line = "run CartPole-v1 --nodes 1 --launcher mp --total-frames 24 --frames-per-batch 24 --out new"
    assert cli.main(line.split()) == 0
    assert forms(old).items() <= forms(TensorDict.load_memmap("new/batch-000000")).items()
