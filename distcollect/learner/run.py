"""One run, as the learner sees it: how far it has come, and its next batch."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase

from distcollect.batches import assembly
from distcollect.batches.episodes import EpisodePlanner, GroupBuffer, GroupedBatch, pad_episodes
from distcollect.batches.info_columns import InfoColumns
from distcollect.batches.starts import Starts
from distcollect.batches.tasks import TaskBatch, Tasks
from distcollect.batches.topology import Topology
from distcollect.data.arrays import Arrays, Key, Shape
from distcollect.data.exclusion import is_excluded
from distcollect.data.keys import NEXT_DONE
from distcollect.learner import checkpoint
from distcollect.learner.engine import Engine
from distcollect.learner.env_calls import EnvCall
from distcollect.learner.versions import Versions
from distcollect.report.episode_log import EpisodeLog
from distcollect.report.statistics import Statistics
from distcollect.transport.messages import Reply
from distcollect.util.errors import summary
from distcollect.util.seeding import seed_of_rank


@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    """What the user's batches are to be like. The collectors' arguments of the same names explain each."""

    #: Either this or `trajs_per_batch` is None.
    frames_per_batch: int | None
    trajs_per_batch: int | None
    traj_format: str
    #: None for an endless run. With `frames_per_batch`, it is a whole number of batches.
    total_frames: int | None
    init_random_frames: int
    reset_at_each_iter: bool
    split_trajs: bool
    exclude_keys: tuple[Key, ...]
    postproc: Callable[[TensorDictBase], Any] | None
    storing_device: torch.device


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The run as of its last delivered batch. It is replaced whole, so a signal handler never sees half a change."""

    frames: int = 0
    batches: int = 0
    next_traj_id: int = 0
    next_task_id: int = 0
    task_checksum: int = 0
    checksum_is_of_last_task: bool = False
    episodes: int = 0


class TimedOut(Exception):
    """No batch came by the deadline. The request stays open."""


class OutOfTasks(Exception):
    """Every task has been delivered."""


def describe_failure(error: BaseException | None) -> str | None:
    """The type and summary of `error`, or None if it is no failure."""
    if error is None or isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
        return None
    return f"{type(error).__name__}: {summary(error)}" if str(error) else type(error).__name__


class Run:
    """Asks the engine for batches, finishes them for the user, and keeps the count.

    `tasks` is None unless the batches hold whole episodes. `rank` gives the number that is mixed into `seed`.
    """

    def __init__(
        self,
        *,
        engine: Engine,
        versions: Versions,
        topology: Topology,
        settings: BatchSettings,
        tasks: Tasks | None,
        min_nodes: int,
        seed: int,
        rank: Callable[[], int],
    ) -> None:
        self.engine, self.versions, self.settings = engine, versions, settings
        self._topology, self._min_nodes = topology, min_nodes
        #: It is alike on all ranks, so that any of them can resume from any checkpoint.
        self.seed, self._rank = seed, rank
        #: Only in a run of rounds.
        self.starts = Starts() if tasks is not None and tasks.in_rounds else None
        self._planner: EpisodePlanner | None = None
        if tasks is not None:
            total, random = settings.total_frames, settings.init_random_frames
            self._planner = EpisodePlanner(tasks, total_frames=total, init_random_frames=random)
        self._trajectories = assembly.Trajectories()
        self._info_columns = InfoColumns()
        self._log = EpisodeLog(counts_cuts=settings.reset_at_each_iter)
        self._statistics = Statistics(topology=topology, log=self._log)
        self.progress = Progress()
        #: What `progress` becomes when the batch that was collected last is delivered.
        self._collected = Progress()
        #: Whether a batch has been asked for.
        self.has_started = False
        self._has_enough_nodes = False
        #: One line on the exception that ended the run, if one did.
        self.failure: str | None = None
        #: What is to be closed after the workers have ended.
        self.resources = contextlib.ExitStack()
        self._has_run_out_of_tasks = False

    def is_finished(self) -> bool:
        total = self.settings.total_frames
        return self._has_run_out_of_tasks or (total is not None and self.progress.frames >= total)

    def batches_left(self) -> int | None:
        """None if that is not known. `total_frames` may end a run of tasks sooner."""
        settings, progress = self.settings, self.progress
        if settings.frames_per_batch is not None:
            total = settings.total_frames
            return None if total is None else (total - progress.frames) // settings.frames_per_batch
        assert self._planner is not None and settings.trajs_per_batch is not None
        tasks = self._planner.tasks.count()
        return None if tasks is None else max(0, -((progress.next_task_id - tasks) // settings.trajs_per_batch))

    def collect(self, *, deadline: float) -> TensorDictBase:
        """The next batch, before `postproc`. It counts as delivered only with `deliver`."""
        if not self.has_started:
            self._start()
        if self._planner is not None:
            self.engine.raise_if_ended()  # before any task is drawn for nothing
            if not self._planner.has_another_batch():
                self._has_run_out_of_tasks = True
                raise OutOfTasks
        weights = self.versions.choose(self.progress.batches)
        if not self._has_enough_nodes and not self.engine.wait_for_nodes(self._min_nodes, deadline=deadline):
            raise TimedOut
        self._has_enough_nodes = True
        grouped = self._batches_to_begin()
        self._statistics.begin_wait()
        try:
            buffer = self.engine.collect(weights, grouped=grouped, deadline=deadline)
        finally:
            self._statistics.end_wait()
        if buffer is None:
            raise TimedOut
        arrays, leading_shape = (
            self._finish_episodes(buffer) if isinstance(buffer, GroupBuffer) else self._finish_frames(buffer)
        )
        self._log_lost_episodes()
        self.engine.calls.statistics.deliver(buffer.sources.values())
        self._statistics.count_batch(version=weights.version, fragments=buffer.sources.values())
        schema = buffer.sources[0].schema
        assert schema is not None
        return assembly.to_batch(arrays, leading_shape, self.settings.storing_device, schema.groups)

    def _batches_to_begin(self) -> list[GroupedBatch]:
        if self._planner is None or self.settings.trajs_per_batch is None:
            return []
        group_size, dispatcher = self.engine.shapes.group_size, self.engine.dispatcher
        window = dispatcher.scheduler.window_for_groups(
            groups_per_batch=-(-self.settings.trajs_per_batch // group_size),
            workers=dispatcher.nodes * self._topology.workers_per_node,
        )
        return self._planner.batches_to_begin(frames=self.progress.frames, window=window, group_size=group_size)

    def _finish_frames(self, buffer: assembly.BatchBuffer) -> tuple[Arrays, Shape]:
        """The batch's arrays, and its dimensions in front of time."""
        arrays = assembly.finish(buffer, self._trajectories, self._info_columns)
        self._log.add_frames(arrays, buffer.sources)
        arrays = self._without_excluded(arrays)
        self._note_collected(frames=arrays[NEXT_DONE].size, tasks=None)
        if not self.settings.split_trajs:
            return arrays, self._topology.leading_shape + self.engine.shapes.of(buffer.sources[0].worker)
        arrays = assembly.split_trajectories(arrays)
        return arrays, arrays[assembly.MASK].shape[1:2]

    def _finish_episodes(self, buffer: GroupBuffer) -> tuple[Arrays, Shape]:
        assert self._planner is not None
        tasks = self._planner.pop()
        arrays = buffer.finish(tasks, first_traj_id=self._trajectories.next_id)
        self._trajectories.next_id += len(tasks)
        self._log.add_episodes(arrays, buffer.sources)
        if self.starts is not None:
            assert buffer.sources[0].schema is not None
            self.starts.compare(arrays, buffer.sources[0].schema)
        arrays = self._without_excluded(arrays)
        self._note_collected(frames=arrays[NEXT_DONE].size, tasks=tasks)
        return (arrays, ()) if self.settings.traj_format == "cat" else (pad_episodes(arrays), (len(tasks),))

    def _without_excluded(self, arrays: Arrays) -> Arrays:
        """The workers have dropped most. What is left was needed here, as the rewards are for the episode log."""
        keys = self.settings.exclude_keys
        return {key: array for key, array in arrays.items() if not is_excluded(key, keys)} if keys else arrays

    def _note_collected(self, *, frames: int, tasks: TaskBatch | None) -> None:
        self._collected = Progress(
            frames=self.progress.frames + frames,
            batches=self.progress.batches + 1,
            next_traj_id=self._trajectories.next_id,
            next_task_id=self.progress.next_task_id + len(tasks or ()),
            task_checksum=self.progress.task_checksum if tasks is None else tasks.checksum,
            checksum_is_of_last_task=self.progress.checksum_is_of_last_task and tasks is None,
            episodes=self._log.episodes,
        )

    def deliver(self, batch: TensorDictBase) -> Any:
        """The batch as the user gets it. It is counted even if `postproc` raises, since it cannot be had again."""
        try:
            return batch if self.settings.postproc is None else self.settings.postproc(batch)
        finally:
            self.progress = self._collected

    def _start(self) -> None:
        self.has_started = True
        self.engine.dispatcher.entropy = seed_of_rank(self.seed, self._rank())
        if self._planner is not None:
            self._planner.tasks.skip_to(
                self.progress.next_task_id,
                checksum=self.progress.task_checksum,
                is_of_last_task=self.progress.checksum_is_of_last_task,
            )
        elif (size := self.settings.frames_per_batch) is not None:
            random_frames = max(0, self.settings.init_random_frames - self.progress.frames)
            self.engine.dispatcher.scheduler.plan(batches=self.batches_left(), random_batches=-(-random_frames // size))

    def pop_episodes(self) -> list[dict[str, Any]]:
        self._log_lost_episodes()
        return self._log.pop()

    def _log_lost_episodes(self) -> None:
        for worker, serial in self.engine.take_lost_workers().items():
            self._log.lose(worker, before_serial=serial)

    def call(self, name: str, call: EnvCall, *, lasts: bool) -> list[Reply]:
        """Each worker's reply to a call on its envs. `results` opens them."""
        if not self._has_enough_nodes:
            self.engine.wait_for_nodes(self._min_nodes)
        return self.engine.call(name, call, lasts=lasts)

    def results(self, what: str, replies: list[Reply]) -> list[Any]:
        for reply in replies:
            self.engine.calls.raise_if_failed(what, reply)
        return [result for reply in replies for result in pickle.loads(reply.pickled)]

    def stats(self) -> dict[str, Any]:
        return self._statistics.report(frames=self.progress.frames, engine=self.engine)

    def state(self) -> dict[str, Any]:
        progress, dispatcher = self.progress, self.engine.dispatcher
        return {
            "format_version": checkpoint.FORMAT_VERSION,
            "entropy": str(self.seed),
            "generation": dispatcher.generation,
            "env_configuration": {name: call.stored() for name, call in self.engine.calls.configuration.items()},
            "env_statistics": self.engine.calls.statistics.state(),
            **vars(progress),
            **self.versions.state(progress.batches),
        }

    def load(self, state_dict: Mapping[str, Any]) -> None:
        state = checkpoint.validated(state_dict)
        frames, total, size = state["frames"], self.settings.total_frames, self.settings.frames_per_batch
        if size is not None and total is not None and (total < frames or (total - frames) % size):
            raise ValueError(
                f"the checkpoint is at frame {frames}, from which batches of frames_per_batch={size} "
                f"do not lead to total_frames={total}: change one of the two"
            )
        calls = {name: EnvCall.from_stored(stored) for name, stored in state["env_configuration"].items()}
        self.versions.load(state)
        self.engine.calls.statistics.load(state["env_statistics"])
        self.progress = Progress(**{name: state[name] for name in vars(self.progress)})
        self._trajectories.next_id, self._log.episodes = state["next_traj_id"], state["episodes"]
        self.seed = int(state["entropy"])
        self.engine.dispatcher.generation = state["generation"] + 1
        self.engine.restore_configuration(calls)

    def note_ending(self, error: BaseException | None) -> None:
        """Remember `error` as the reason for the end of the run, unless it has ended already."""
        if not self.engine.is_closed:
            self.failure = describe_failure(error) or self.failure

    def close(self, error: BaseException | None = None) -> None:
        self.note_ending(error)
        with self.resources:
            self.engine.close()
