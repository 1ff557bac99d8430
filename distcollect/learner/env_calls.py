"""What the learner asks of envs, and keeps for new ones: calls, and their wrappers' statistics. No I/O and no lock."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from distcollect.batches.topology import Topology
from distcollect.data import plain
from distcollect.data.fragment import Fragment
from distcollect.data.running_statistics import LOAD_STATISTICS
from distcollect.shipping.pickling import serialize
from distcollect.transport.messages import Call, NodeSpec, Reply
from distcollect.util.errors import WorkerError

#: A worker's node and its number there, which keep their factory when a resume has more or fewer workers on each node.
#: Its rank follows, unless that is 0.
_Place = tuple[int, ...]


def setting_name(method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """The name under which a call of `configure_env` displaces earlier ones: what it sets, less the values."""
    if method == "call" and args:  # a vector env passes it on
        return f"call({setting_name(str(args[0]), args[1:], kwargs)})"
    if method in ("set_wrapper_attr", "set_attr") and args:
        return f"{method}({args[0]})"
    return f"{method}({', '.join(f'{keyword}=' for keyword in sorted(kwargs))})" if kwargs else method


@dataclass(frozen=True, kw_only=True)
class EnvCall:
    """A call of an env's method, given as `(name, args, kwargs)`."""

    #: For the workers.
    pickled: bytes
    #: For a checkpoint, as `data/plain.py` encodes it. None if it holds other objects, or is not to last.
    plain: Any = None

    @staticmethod
    def of(call: tuple[str, Any, Any], *, what: str, lasts: bool) -> EnvCall:
        pickled = serialize(f"{what}'s arguments", call)
        return EnvCall(pickled=pickled, plain=plain.encode(call) if lasts and plain.stands_alone(call) else None)

    def stored(self) -> Any:
        return torch.frombuffer(bytearray(self.pickled), dtype=torch.uint8) if self.plain is None else self.plain

    @staticmethod
    def from_stored(stored: Any) -> EnvCall:
        """A pickle is passed on as it is, and only the workers load it."""
        if isinstance(stored, torch.Tensor):
            return EnvCall(pickled=stored.numpy(force=True).tobytes())
        return EnvCall.of(plain.decode(stored, gpu=torch.device("cpu")), what="configure_env", lasts=True)


class EnvCalls:
    """Makes the `Call`s to send, and takes their replies."""

    def __init__(self, topology: Topology, statistics: EnvStatistics) -> None:
        self._topology = topology
        self._numbers = itertools.count()
        #: A new worker loads them after its configuration.
        self._statistics = statistics
        #: By `setting_name`, the latest `configure_env` that succeeded, oldest first. It is replaced, never edited.
        self.configuration: Mapping[str, EnvCall] = {}
        #: The number and name of the user's latest call, and the call if workers that join meanwhile need it too.
        self._number, self._name = -1, ""
        self._lasting: EnvCall | None = None
        self.awaited: set[int] = set()
        self._replies: dict[int, Reply] = {}
        #: By number, the worker and name of each repeated call that has not been answered.
        self._repeats: dict[int, tuple[int, str]] = {}

    def begin(self, name: str, call: EnvCall, *, workers: Collection[int], lasts: bool) -> list[Call]:
        self._number, self._name, self._lasting = next(self._numbers), name, call if lasts else None
        self.awaited, self._replies = set(workers), {}
        return [
            Call(worker=worker, number=self._number, name=self._name, pickled=call.pickled, lasts=lasts)
            for worker in sorted(workers)
        ]

    def finish(self) -> list[Reply]:
        """The replies, once none is awaited. A call that raised anywhere does not last."""
        replies = [reply for _, reply in sorted(self._replies.items())]
        if self._lasting is not None and all(reply.traceback is None for reply in replies):
            self._remember({self._name: self._lasting})
        self._lasting, self._replies = None, {}
        return replies

    def _remember(self, calls: Mapping[str, EnvCall]) -> None:
        earlier = {name: each for name, each in self.configuration.items() if name not in calls}
        self.configuration = {**earlier, **calls}

    def restore(self, calls: Mapping[str, EnvCall], *, workers: Iterable[int]) -> list[Call]:
        """Take over a checkpoint's configuration, and repeat it on the workers that have joined."""
        self._remember(calls)
        return [call for worker in sorted(workers) for call in self._repeat(worker, calls)]

    def join(self, worker: int) -> list[Call]:
        """What a new worker must do before its first step."""
        calls = self._repeat(worker, self.configuration)
        if self._lasting is not None:
            self.awaited.add(worker)
            calls.append(
                Call(worker=worker, number=self._number, name=self._name, pickled=self._lasting.pickled, lasts=True)
            )
        return calls

    def _repeat(self, worker: int, calls: Mapping[str, EnvCall]) -> list[Call]:
        pickles = {name: call.pickled for name, call in calls.items()} | self._statistics.calls_for(worker)
        numbers = {name: next(self._numbers) for name in pickles}
        self._repeats |= {number: (worker, name) for name, number in numbers.items()}
        return [
            Call(worker=worker, number=numbers[name], name=name, pickled=pickled, lasts=True)
            for name, pickled in pickles.items()
        ]

    def lose(self, workers: Collection[int]) -> None:
        self.awaited.difference_update(workers)
        self._repeats = {number: repeat for number, repeat in self._repeats.items() if repeat[0] not in workers}

    def receive(self, reply: Reply) -> None:
        """Raises a `WorkerError` if a repeated call failed, since that worker's envs now differ from the others."""
        if reply.number == self._number:
            self._replies[reply.worker] = reply
            self.awaited.discard(reply.worker)
        elif (repeat := self._repeats.pop(reply.number, None)) is not None:
            self.raise_if_failed(f"configure_env({repeat[1]!r}), repeated for a new env,", reply)

    def raise_if_failed(self, what: str, reply: Reply) -> None:
        if reply.traceback is not None:
            raise WorkerError(
                f"{what} raised in worker {reply.worker}: {reply.traceback.splitlines()[-1]}",
                stage="user code",
                node=self._topology.node_of(reply.worker),
                worker=reply.worker,
                remote_traceback=reply.traceback,
            )


class EnvStatistics:
    """Those of each worker's last delivered fragment."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._factories: dict[_Place, Any] = {}
        #: The serial of the fragment, and its pickled statistics. It is replaced, never edited: other threads read it.
        self._latest: Mapping[_Place, tuple[int, bytes]] = {}
        #: Those that the other ranks have, for a checkpoint.
        self._of_others: Mapping[_Place, tuple[int, bytes]] = {}

    def _place(self, worker: int) -> _Place:
        number, rank = divmod(worker, self._topology.world_size)
        return (*divmod(number, self._topology.workers_per_node), *([rank] if rank else []))

    def add_nodes(self, specs: Iterable[NodeSpec]) -> None:
        """Call this before their workers can join."""
        self._factories |= {self._place(each.id)[:2]: each.factory for spec in specs for each in spec.workers}

    def deliver(self, fragments: Iterable[Fragment]) -> None:
        if not (carriers := [fragment for fragment in fragments if fragment.env_statistics]):
            return
        latest = dict(self._latest)
        for fragment in carriers:
            place, new = self._place(fragment.worker), (fragment.serial, fragment.env_statistics or b"")
            latest[place] = max(latest.get(place, new), new)  # one that stands in may overtake its worker's others
        self._latest = latest

    def own(self) -> Mapping[_Place, tuple[int, bytes]]:
        """Those that this rank's workers have delivered, rather than a checkpoint."""
        return {place: each for place, each in self._latest.items() if each[0] >= 0}

    def note_others(self, of_ranks: Iterable[Mapping[_Place, tuple[int, bytes]]]) -> None:
        self._of_others = {place: each for own in of_ranks for place, each in own.items()}

    def calls_for(self, worker: int) -> dict[str, bytes]:
        """By name, the call that a new worker needs before its first step, if it needs one.

        One without statistics of its own takes those of another with an equal factory.
        """
        place, latest = self._place(worker), self._latest
        alike = (other for other in sorted(latest) if self._factories.get(other[:2]) == self._factories[place[:2]])
        if (source := place if place in latest else next(alike, None)) is None:
            return {}
        return {LOAD_STATISTICS: pickle.dumps((LOAD_STATISTICS, (latest[source][1],), {}))}

    def state(self) -> dict[_Place, Any]:
        """As tensors, which `torch.load` accepts by default."""
        latest = {**self._latest, **self._of_others}
        return {place: _converted(pickle.loads(each), torch.from_numpy) for place, (_, each) in latest.items()}

    def load(self, state: Mapping[_Place, Any]) -> None:
        try:
            arrays = {place: _converted(each, lambda tensor: tensor.numpy(force=True)) for place, each in state.items()}
        except (AttributeError, TypeError):
            raise ValueError("the checkpoint is damaged: its 'env_statistics' are not tensors by name") from None
        self._latest = {place: (-1, pickle.dumps(each)) for place, each in arrays.items()}


def _converted(statistics: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    return {
        kind: [{name: convert(value) for name, value in each.items()} for each in moments]
        for kind, moments in statistics.items()
    }
