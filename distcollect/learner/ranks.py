"""How the ranks of the user's process group tell each other things, their errors included."""

from __future__ import annotations

import collections
import contextlib
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from distcollect.util import checks
from distcollect.util.errors import LaunchError, WorkerError, describe_failure

T = TypeVar("T")
#: One rank's error is raised on the others as the first of these that fits, so that all take one `except` clause.
_ERRORS = (WorkerError, LaunchError, ValueError, TypeError)
_USUAL_BYTES = 1024
#: Whoever lets go of a call last frees its tensors, which takes the GIL. If that is gloo's thread, and the script is
#: exiting by then, the process aborts.
_latest_calls: collections.deque[dist.Work] = collections.deque(maxlen=8)


class RankLost(RuntimeError):
    """The group itself has failed."""


class Ranks:
    """Use it only in the script's thread: a collective call from another could come between the script's own."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = checks.process_group("process_group", group)
        self.rank, self.world_size = dist.get_rank(group), dist.get_world_size(group)
        kinds = [each.partition(":")[0] for each in dist.get_backend_config(group).split(",")]  # as in "cuda:nccl"
        self._device = torch.device("cpu") if "cpu" in kinds else group.bound_device_id or torch.device(kinds[0])

    def share(self, call: str, work: Callable[[], T]) -> list[T]:
        """What `work` returns on each rank. If it raises on one, all raise. `call` is the script's, for errors."""
        try:
            result = work()
        except Exception as error:
            kind = next((each for each in _ERRORS if isinstance(error, each)), RuntimeError)
            with contextlib.suppress(RankLost):  # this error says more
                self._gather(call, (kind, describe_failure(error)), None)
            raise
        gathered = self._gather(call, None, result)
        for rank, (its_call, failure, _) in enumerate(gathered):
            if failure is not None:
                raise failure[0](f"rank {rank} failed in {its_call}: {failure[1]}")
            if its_call != call:
                raise RuntimeError(
                    f"rank {self.rank} is in {call}, but rank {rank} is in {its_call}: with process_group, every rank "
                    "must make these calls, in the same order"
                )
        return [each for _, _, each in gathered]

    def _gather(self, call: str, failure: Any, result: Any) -> list[Any]:
        """`all_gather_object` in one collective call rather than two, unless a pickle is long."""
        pickled = pickle.dumps((call, failure, result))
        message = len(pickled).to_bytes(8, "little") + pickled
        try:
            rows = self._swap(message, size=_USUAL_BYTES)
            if (longest := 8 + max(int.from_bytes(row[:8], "little") for row in rows)) > _USUAL_BYTES:
                rows = self._swap(message, size=longest)
        except RuntimeError as error:
            raise RankLost(
                f"rank {self.rank} lost another rank in {call}. That one has ended, or did not make the call within "
                f"process_group's timeout. Its own output may say why ({error})"
            ) from error
        return [pickle.loads(row[8:]) for row in rows]

    @torch.inference_mode(False)  # gloo's threads cannot write into tensors that were made in it
    def _swap(self, message: bytes, *, size: int) -> list[bytes]:
        """Each rank's message, cut or padded to `size`."""
        own = torch.frombuffer(bytearray(message[:size].ljust(size)), dtype=torch.uint8).to(self._device)
        rows = own.new_empty(self.world_size, size)
        if self._device.type == "cpu":  # gloo would gather in a ring, where only its neighbours notice a rank's death
            work = dist.all_to_all_single(rows, own.repeat(self.world_size, 1), group=self._group, async_op=True)
        else:
            work = dist.all_gather(list(rows), own, group=self._group, async_op=True)
        _latest_calls.append(work)
        work.wait()
        return [row.tobytes() for row in rows.numpy(force=True)]
