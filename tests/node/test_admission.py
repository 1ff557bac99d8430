import random

import pytest

from distcollect.node.admission import Admission
from distcollect.transport.messages import Call, Collect, SharedTensor, SharedWeights


def version(number, *, head=10, trunk=0):
    """Each has a head of its own, and all share their trunk."""
    sizes = {"head": (head, number), "trunk": (trunk, -1)}
    tensors = {name: SharedTensor(form=None, offset=0, size=size, stamp=stamp) for name, (size, stamp) in sizes.items()}
    return SharedWeights(version=number, path="", tensors=tensors, late=frozenset())


def credit(worker, serial=0):
    return Collect(worker=worker, serial=serial, random=False, seeds=None)


def started(admission, newest):
    commands = list(admission.release(newest))
    return {each.worker: weights.version for weights, each in zip(commands[::2], commands[1::2], strict=True)}


def with_workers(count, *, newer_will_do):
    admission = Admission(newer_will_do=newer_will_do)
    for worker in range(count):
        admission.join(worker)
    return admission


@pytest.mark.parametrize(("trunk", "built_bytes", "fitting"), [(0, 0, 2), (20, 0, 4), (0, 40, 5)])
def test_further_versions_may_take_as_much_as_the_policy_and_a_credit_that_needs_more_waits(
    trunk, built_bytes, fitting
):
    admission = with_workers(6, newer_will_do=False)
    admission.built_bytes = built_bytes
    for worker in range(6):
        admission.add(credit(worker), newest := version(worker, trunk=trunk))
    assert started(admission, newest) == {worker: worker for worker in range(fitting)}
    assert started(admission, newest) == {}
    admission.lose(0)
    assert started(admission, newest) == {fitting: fitting}


def test_where_a_newer_version_will_do_a_credit_joins_one_in_use():
    admission = with_workers(3, newer_will_do=True)
    admission.add(credit(0), version(1))
    assert started(admission, version(5)) == {0: 5}
    admission.add(credit(1), version(4))
    admission.add(credit(2), version(6))
    assert started(admission, version(7)) == {1: 5, 2: 7}


@pytest.mark.parametrize("newer_will_do", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_every_command_is_released_in_order_and_within_the_limit(seed, newer_will_do):
    draws, admission, newest = random.Random(seed), with_workers(4, newer_will_do=newer_will_do), version(0)
    queued, running, last = {worker: [] for worker in range(4)}, {}, {}
    for serial in range(600):
        worker, chance = draws.randrange(4), draws.random() if serial < 200 else 1
        if chance < 0.2:
            newest = version(newest.version + 1)
        elif chance < 0.6:
            command = (
                credit(worker, serial) if chance < 0.5 else Call(worker=worker, number=serial, pickled=b"", name="")
            )
            admission.add(command, newest)
            queued[worker].append((command, newest.version))
        elif running.pop(worker, None) is not None:
            admission.finish(worker)
        for command in admission.release(newest):
            if isinstance(command, SharedWeights):
                used = command.version
                continue
            expected, sent_with = queued[command.worker].pop(0)
            assert command is expected and command.worker not in running
            if isinstance(command, Collect):
                assert used >= max(sent_with, last.get(command.worker, 0)) and (newer_will_do or used == sent_with)
                running[command.worker] = last[command.worker] = used
        assert len(set(running.values())) <= 2 and (running or not any(queued.values()))
    assert not any(queued.values())
