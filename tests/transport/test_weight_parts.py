import random

import pytest
import torch

from distcollect.data.weights import Form, TensorStore
from distcollect.transport import weights as transport
from distcollect.transport.messages import Weights
from distcollect.transport.weights import WeightsReceiver, WeightsSender
from tests.transport.parts import deliver

PART_BYTES = 100_000


def contents(weights):
    return {name: stored.read().numpy().tobytes() for name, stored in weights.tensors.items()}


class Connection:
    def __init__(self):
        self.sender, self.receiver, self.holds = WeightsSender(), WeightsReceiver(), {}

    def carry(self, weights):
        parts = list(self.sender.parts(weights))
        *unfinished, received = deliver(self.receiver, parts)
        assert not any(unfinished) and all(sum(map(len, part.data)) <= PART_BYTES for part in parts)
        now = contents(weights)
        differing = {name: data for name, data in now.items() if self.holds.get(name) != data}
        assert {piece.name for part in parts for piece in part.pieces} == differing.keys()
        assert sum(len(data) for part in parts for data in part.data) == sum(map(len, differing.values()))
        self.holds = now
        return received


@pytest.mark.full
@pytest.mark.parametrize("seed", range(3))
def test_versions_cross_two_hops_whole_whichever_are_skipped_and_never_change_afterwards(seed, monkeypatch):
    monkeypatch.setattr(transport, "PART_BYTES", PART_BYTES)
    draw, store = random.Random(seed), TensorStore()
    tensors = {f"of {size}": torch.zeros(size) for size in (0, 1, 7, 10_000, 20_000, 25_000, 50_000, 60_001)}
    to_node, to_worker, snapshot, in_use = Connection(), Connection(), {}, []
    for version in range(60):
        for tensor in tensors.values():
            if len(tensor) and draw.random() < 0.3:
                tensor[draw.choice([0, -1, draw.randrange(len(tensor))])] += 1
        snapshot = store.store({name: (each, Form.of(each)) for name, each in tensors.items()}, earlier=[snapshot])
        if (luck := draw.random()) < 0.2:  # the worker is replaced, perhaps with its node
            to_node, to_worker = Connection() if luck < 0.1 else to_node, Connection()
        expected = {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}
        weights = Weights(version=version, tensors=snapshot)
        if draw.random() < 0.6:
            relayed = to_node.carry(weights)
            in_use += [(weights, expected), (relayed, expected)]
            if draw.random() < 0.6:
                in_use.append((to_worker.carry(relayed), expected))
        assert all(contents(each) == its_contents for each, its_contents in in_use)
        in_use = [each for each in in_use if draw.random() < 0.5]


def test_a_receiver_reuses_the_memory_of_a_version_that_is_no_longer_in_use():
    sender, receiver, store, addresses = WeightsSender(), WeightsReceiver(), TensorStore(), set()
    for version in range(3):
        tensor = torch.full([3_000_000], float(version))
        snapshot = store.store({"weight": (tensor, Form.of(tensor))})
        *_, received = deliver(receiver, sender.parts(Weights(version=version, tensors=snapshot)))
        assert torch.equal(received.tensors["weight"].read(), tensor)
        addresses.add(received.tensors["weight"].data.ctypes.data)
        del received
    assert len(addresses) == 1
