"""One run, as the learner sees it: how far it has come, and its next batch."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from tensordict import TensorDictBase

from distcollect.batches.assembly import LaidOut
from distcollect.batches.base import Batches, Buffer, Progress
from distcollect.data.exclusion import is_excluded
from distcollect.data.keys import NEXT_DONE
from distcollect.learner import checkpoint
from distcollect.learner.engine import Engine, MakePool
from distcollect.learner.env_calls import EnvCall, EnvCalls, EnvStatistics, setting_name
from distcollect.learner.versions import Versions
from distcollect.policy.supply import BuiltPolicies
from distcollect.report.episode_log import EpisodeLog
from distcollect.report.journal import Entry, Journal
from distcollect.report.statistics import Statistics
from distcollect.transport.messages import NodeSpec
from distcollect.util.errors import describe_failure
from distcollect.util.seeding import seed_of_rank

T = TypeVar("T")
#: How soon a wait for a batch notices a signal.
PAUSE_SECONDS = 0.2


class TimedOut(Exception):
    """No batch came by the deadline. The request stays open, and the text says what it is waiting for."""


class Signalled(Exception):
    """The signal of `requeue_on_signal` came before the batch did."""


class OutOfTasks(Exception):
    """Every task has been delivered."""


class Run:
    """Asks the engine for batches, finishes them for the user, and keeps the count. An error in a wait closes it.

    `spec_of` gives a node's spec by its number, and `seeds_rank` the number that is mixed into `seed`.
    """

    def __init__(
        self,
        *,
        batches: Batches[Any],
        make_pool: MakePool,
        spec_of: Callable[[int], NodeSpec],
        versions: Versions,
        policies: BuiltPolicies,
        storing_device: torch.device,
        min_nodes: int,
        seed: int,
        seeds_rank: Callable[[], int],
    ) -> None:
        self._batches, self._spec_of, self._options, self._min_nodes = batches, spec_of, batches.options, min_nodes
        self._storing_device, self.policies = storing_device, policies
        self.versions, self.total_frames = versions, batches.total_frames
        #: It is alike on all ranks, so that any of them can resume from any checkpoint.
        self.seed, self._seeds_rank = seed, seeds_rank
        #: How often the run has been resumed.
        self._generation = 0
        self._log, self._journal = EpisodeLog(counts_cuts=self._options.reset_at_each_iter), Journal()
        self._statistics = Statistics(node_of=batches.topology.node_of, log=self._log)
        self._env_statistics = EnvStatistics(batches.topology)
        self._calls = EnvCalls(batches.topology, self._env_statistics)
        self.progress = Progress()
        #: What `progress` becomes when the batch that was collected last is delivered.
        self._collected = Progress()
        #: Whether a batch has been asked for.
        self.has_started = False
        self._has_enough_nodes = False
        #: After this time `configure_env` no longer waits for the first nodes. They get the call when they join.
        self._configure_by = math.inf
        #: One line on the exception that ended the run, if one did.
        self.failure: str | None = None
        #: What is to be closed after the workers have ended.
        self.resources = contextlib.ExitStack()
        self._has_run_out_of_tasks = False
        #: The folder with the status, job files and logs of a run that has nodes.
        self.folder: Path | None = None
        #: That of each rank, if several are one run.
        self.folders_of_ranks: list[Path | None] = []
        self._engine = Engine(
            make_pool=make_pool,
            batches=batches,
            policies=policies,
            calls=self._calls,
            journal=self._journal,
            pin_memory=storing_device.type == "cuda",
        )

    @property
    def nodes(self) -> int:
        return self._batches.nodes

    @property
    def rank(self) -> int:
        """Among the learners of this run."""
        return self._batches.topology.rank

    def share(self, call: str, work: Callable[[], T]) -> list[T]:
        """What `work` returns on each rank of this run, once all have done it."""
        return [work()]

    def launch(self, count: int) -> None:
        """Start the first nodes."""
        with self._or_close():
            self.add_nodes(count)
            self._engine.raise_if_ended()

    def add_nodes(self, count: int) -> None:
        self._engine.raise_if_ended()
        specs = [self._spec_of(node) for node in range(self.nodes, self.nodes + count)]
        self._env_statistics.add_nodes(specs)
        self._engine.add_nodes(specs)

    @contextlib.contextmanager
    def _or_close(self) -> Iterator[None]:
        try:
            yield
        except (TimedOut, Signalled, OutOfTasks):
            raise
        except BaseException as error:
            self.close(error)
            raise

    def wait_for_nodes(self) -> None:
        with self._or_close():
            self._engine.wait_for_nodes(self._min_nodes)

    def is_finished(self) -> bool:
        total = self.total_frames
        return self._has_run_out_of_tasks or (total is not None and self.progress.frames >= total)

    def is_closed(self) -> bool:
        return self._engine.is_closed

    def length(self) -> int:
        """The number of batches in the whole run. Raises a `TypeError` if that is not known."""
        return self.progress.batches + self._batches.batches_left(self.progress)

    def collect(self, *, deadline: float, is_signalled: Callable[[], bool] | None = None) -> TensorDictBase:
        """The next batch, before `postproc`. It counts as delivered only with `deliver`."""
        with self._or_close():
            while is_signalled is None or not is_signalled():
                self._begin()
                if self._has_run_out_of_tasks:
                    raise OutOfTasks
                pause_at = deadline if is_signalled is None else min(deadline, time.monotonic() + PAUSE_SECONDS)
                if self._wait(deadline=pause_at) is not None:
                    laid_out = self._finish()
                    assert laid_out is not None
                    return laid_out.to_batch(self._storing_device)
                if pause_at == deadline:
                    raise TimedOut(self._engine.describe_wait())
            raise Signalled

    def _begin(self) -> None:
        """Find out whether there is another batch."""
        if not self.has_started:
            self.has_started, entropy = True, seed_of_rank(self.seed, self._seeds_rank())
            self._batches.start(self.progress, entropy=entropy, generation=self._generation)
        self._engine.raise_if_ended()  # before any task is drawn for nothing
        self._has_run_out_of_tasks = not self._batches.has_another_batch()

    def _wait(self, *, deadline: float) -> Buffer | None:
        """Ask for that batch, and return its buffer if that is full by the deadline. It stays until `_finish`."""
        weights = self.versions.choose(self.progress.batches)
        if not self._has_enough_nodes and not self._engine.wait_for_nodes(self._min_nodes, deadline=deadline):
            return None
        self._has_enough_nodes = True
        self._batches.plan(self.progress)
        self._statistics.begin_wait()
        try:
            return self._engine.wait_for_batch(weights, deadline=deadline)
        finally:
            self._statistics.end_wait()

    def _finish(self) -> LaidOut | None:
        """None if the tasks ran out before this rank's."""
        buffer = self._engine.take_batch()
        arrays, progress = self._batches.finish(buffer, self.progress, self._log)
        frames = progress.frames + (arrays[NEXT_DONE].size if arrays else 0)
        self._collected = replace(progress, frames=frames, batches=progress.batches + 1, episodes=self._log.episodes)
        if not arrays:
            return None
        # The workers have dropped most. What is left was needed here, as the rewards are for the episode log.
        if excluded := self._options.exclude_keys:
            arrays = {key: array for key, array in arrays.items() if not is_excluded(key, excluded)}
        arrays, leading_shape = self._batches.lay_out(arrays, buffer)
        self._log_lost_episodes()
        self._env_statistics.deliver(buffer.sources.values())
        self._statistics.count_batch(version=self.versions.number, fragments=buffer.sources.values())
        schema = buffer.sources[0].schema
        assert schema is not None
        return LaidOut(arrays, leading_shape, schema.groups)

    def deliver(self, batch: TensorDictBase) -> Any:
        """The batch as the user gets it. It is counted even if `postproc` raises, since it cannot be had again."""
        try:
            return batch if self._options.postproc is None else self._options.postproc(batch)
        finally:
            self.progress = self._collected

    def pop_episodes(self) -> list[dict[str, Any]]:
        self._log_lost_episodes()
        return self._log.pop()

    def _log_lost_episodes(self) -> None:
        for worker, serial in self._engine.take_lost_workers().items():
            self._log.lose(worker, before_serial=serial)

    def call(self, method: str, args: Any, kwargs: Any, *, lasts: bool) -> list[Any]:
        """Each env's result. An exception in the method leaves the run open."""
        what = "configure_env" if lasts else "call_env"
        call = EnvCall.of((method, args, kwargs), what=what, lasts=lasts)
        with self._or_close():
            if not self._has_enough_nodes:
                self._engine.wait_for_nodes(self._min_nodes, deadline=self._configure_by if lasts else math.inf)
            replies = self._engine.call(setting_name(method, args, kwargs), call, lasts=lasts)
        for reply in replies:
            self._calls.raise_if_failed(f"{what}({method!r})", reply)
        return [result for reply in replies for result in pickle.loads(reply.pickled)]

    def stats(self) -> dict[str, Any]:
        rows, received = self._engine.node_rows(), self._engine.bytes_received()
        return self._statistics.report(
            frames=self.progress.frames, node_rows=rows, servers=self._engine.servers(), bytes_received=received
        )

    def events(self) -> list[Entry]:
        return list(self._journal.latest)

    def state(self) -> dict[str, Any]:
        progress = self.progress
        fields = {
            "entropy": str(self.seed),
            "generation": self._generation,
            "env_configuration": {name: call.stored() for name, call in self._calls.configuration.items()},
            "env_statistics": self._env_statistics.state(),
            **vars(progress),
            **self.versions.state(progress.batches),
        }
        return checkpoint.stored(fields)

    def load(self, state_dict: Mapping[str, Any]) -> None:
        state = checkpoint.validated(state_dict)
        self._batches.check_resume(frames=state["frames"])
        calls = {name: EnvCall.from_stored(stored) for name, stored in state["env_configuration"].items()}
        self.versions.load(state)
        self._env_statistics.load(state["env_statistics"])
        self.progress = Progress(**{name: state[name] for name in vars(self.progress)})
        self._log.episodes = state["episodes"]
        self.seed = int(state["entropy"])
        self._generation = state["generation"] + 1
        self._engine.restore_configuration(calls)

    def note_ending(self, error: BaseException | None) -> None:
        """Remember `error` as the reason for the end of the run, unless it has ended already."""
        if not self._engine.is_closed:
            self.failure = describe_failure(error) or self.failure

    def close(self, error: BaseException | None = None) -> None:
        self.note_ending(error)
        with self.resources:
            self._engine.close()


def close_when_dropped(owner: object, close: Callable[[], None]) -> None:
    """Call `close` when nothing refers to `owner` any more, or at exit."""
    pid = os.getpid()

    def finalize() -> None:
        if os.getpid() != pid:  # a forked child, such as a DataLoader's
            return
        if threading.current_thread().name.startswith("distcollect"):  # it may be a thread that `close` joins
            threading.Thread(target=close).start()
        else:
            close()

    weakref.finalize(owner, finalize)
