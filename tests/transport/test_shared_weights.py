import os

import pytest
import torch

from distcollect.data.weights import Form, TensorStore
from distcollect.transport import weights as transport
from distcollect.transport.messages import Weights
from distcollect.transport.weights import SharedWeightsReceiver, WeightsSender, open_shared
from tests.transport.parts import deliver


def pusher():
    sender, receiver, store, latest = WeightsSender(), SharedWeightsReceiver(), TensorStore(), {}

    def push(**tensors):
        latest.update(store.store({name: (each, Form.of(each)) for name, each in tensors.items()}, earlier=[latest]))
        *_, whole = deliver(receiver, sender.parts(Weights(version=0, tensors=dict(latest))))
        return whole

    return push


def read(shared):
    return {name: stored.read().to_dense().tolist() for name, stored in open_shared(shared).items()}


def test_a_version_stays_whole_while_it_is_kept_and_its_room_is_used_again_afterwards(monkeypatch):
    monkeypatch.setattr(transport, "PART_BYTES", 100)
    push = pusher()
    first = push(changing=torch.arange(100.0), frozen=torch.ones(3), empty=torch.ones(0))
    sizes = []
    for value in range(1, 9):
        latest = push(changing=torch.full((100,), float(value)))
        assert read(latest) == {"changing": [value] * 100, "frozen": [1] * 3, "empty": []}
        sizes.append(os.stat(latest.path).st_size)
    assert read(first)["changing"] == list(range(100))
    assert len(set(sizes[1:])) == 1


def test_a_sparse_tensor_may_grow():
    push = pusher()
    for count in (1, 2000, 5, 4000):
        dense = (torch.arange(4000) < count).float()
        assert read(push(sparse=dense.to_sparse(), beside=torch.ones(2))) == {
            "sparse": dense.tolist(),
            "beside": [1, 1],
        }


def test_a_worker_cannot_change_the_nodes_copy():
    push = pusher()
    shared = push(weight=torch.ones(4))
    open_shared(shared)["weight"].read().zero_()
    assert read(shared) == {"weight": [1] * 4}


def test_no_room_is_an_error_that_names_the_place(monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", refuse)
    with pytest.raises(MemoryError, match=r"/dev/shm on .* has no room"):
        pusher()(weight=torch.ones(4))
