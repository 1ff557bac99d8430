"""The log behind `pop_episodes`, and the episode statistics. Both are worked out from delivered fragments alone."""

from __future__ import annotations

import collections
import itertools
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from distcollect.data.arrays import Arrays
from distcollect.data.fragment import Fragment, in_stretches
from distcollect.data.infos import unpickled_infos
from distcollect.data.keys import NEXT_DONE, NEXT_TERMINATED, TASK_ID, TRAJ_IDS
from distcollect.data.pieces import Pieces
from distcollect.data.recording import IN_A_GAP, Episodes, Played
from distcollect.data.rewards import Rewards

_LOGGED = 10_000
_IN_STATISTICS = 100
_TERMINATED, _TRUNCATED, _CUT, _LOST = range(4)
_ENDS = ("terminated", "truncated", "cut", "lost")


@dataclass(frozen=True, kw_only=True)
class _Ended:
    """Trajectories that ended together, as arrays. They become dicts only if somebody asks."""

    rewards: Rewards
    totals: np.ndarray
    traj_ids: np.ndarray
    worker_ids: np.ndarray
    versions: np.ndarray
    ends: np.ndarray
    #: Pickled lists of infos, by slot, and the slot from whose list each trajectory takes the next.
    infos: Mapping[int, bytes]
    slots: np.ndarray
    #: None in a run without tasks.
    task_ids: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.ends)

    def as_dicts(self) -> Iterator[dict[str, Any]]:
        infos = {slot: unpickled_infos(pickled) for slot, pickled in self.infos.items()}
        columns = (self.totals[:, 0], self.traj_ids, self.worker_ids, self.versions, self.ends, self.slots)
        rows = zip(self.rewards.describe(self.totals), *(column.tolist() for column in columns), strict=True)
        for place, (returns, length, traj_id, worker_id, version, end, slot) in enumerate(rows):
            yield returns | {
                "length": int(length),
                "traj_id": traj_id,
                **({} if self.task_ids is None else {"task_id": int(self.task_ids[place])}),
                "worker_id": worker_id,
                "policy_version": version,
                "end": _ENDS[end],
                "info": dict(next(infos[slot])) if slot in infos else {},
            }


class _Ends(NamedTuple):
    """The trajectories that end in one batch. Each array has an entry for each."""

    slots: np.ndarray
    #: The step of its slot at which, or for an episode in a gap after which, it ended.
    times: np.ndarray
    totals: np.ndarray
    traj_ids: np.ndarray
    kinds: np.ndarray


def _kinds(*, terminated: np.ndarray, is_cut: np.ndarray) -> np.ndarray:
    return np.where(is_cut, _CUT, np.where(terminated, _TERMINATED, _TRUNCATED))


def _ends_at(arrays: Arrays, steps: np.ndarray, *, totals: np.ndarray, is_cut: np.ndarray, slots: np.ndarray) -> _Ends:
    """The trajectories that end on these steps of the batch, counted through all slots and rows."""
    kinds = _kinds(terminated=arrays[NEXT_TERMINATED].take(steps), is_cut=is_cut)
    times = steps % arrays[NEXT_DONE].shape[2]
    return _Ends(slots=slots, times=times, totals=totals, traj_ids=arrays[TRAJ_IDS].take(steps), kinds=kinds)


def _ids_of(episodes: Episodes, traj_ids: np.ndarray) -> np.ndarray:
    """The id of each one's last step among `traj_ids`, [rows, steps]."""
    return np.where(episodes.steps == IN_A_GAP, IN_A_GAP, traj_ids[episodes.rows, episodes.steps])


def _played_ends(played: Played, slot: int, traj_ids: np.ndarray) -> _Ends:
    ended = played.ended
    return _Ends(
        slots=np.full(len(ended.rows), slot),
        # They never go back, since a slot's infos are taken in order.
        times=np.maximum.accumulate(np.where(ended.steps == IN_A_GAP, traj_ids.shape[1], ended.steps)),
        totals=ended.totals,
        traj_ids=_ids_of(ended, traj_ids),
        kinds=_kinds(terminated=played.terminated, is_cut=played.is_cut),
    )


def _in_order_of_time(parts: list[_Ends]) -> _Ends:
    joined = _Ends(*map(np.concatenate, zip(*parts, strict=True)))
    order = np.argsort(joined.times, kind="stable")
    return _Ends(*(column[order] for column in joined))


@dataclass(frozen=True, kw_only=True)
class _Unfinished:
    """Where the rows of some fragments stood after them. The arrays are [fragments, rows, ...]."""

    sources: list[Fragment]
    rewards: Rewards
    is_running: np.ndarray
    traj_ids: np.ndarray
    totals: np.ndarray
    began_midway: np.ndarray


class EpisodeLog:
    """Follows trajectories through the delivered batches, and keeps those that end.

    Args:
        counts_cuts: Whether cut trajectories count in the statistics, as they do under `reset_at_each_iter`.
    """

    def __init__(self, *, counts_cuts: bool) -> None:
        self._counts_cuts = counts_cuts
        self._rewards: Rewards | None = None
        #: By worker: its last delivered fragment, as a place among those that came with it.
        self._unfinished: dict[int, tuple[_Unfinished, int]] = {}
        self._log: collections.deque[_Ended] = collections.deque()
        #: How many trajectories the log holds, and how many at the start of its first entry it has dropped.
        self._kept = self._dropped_from_first = 0
        self._limit = _LOGGED
        self.dropped = self.episodes = 0
        self.returns: collections.deque[float] = collections.deque(maxlen=_IN_STATISTICS)
        self.lengths: collections.deque[int] = collections.deque(maxlen=_IN_STATISTICS)

    @np.errstate(all="ignore")  # rewards may be infinite
    def add_frames(self, arrays: Arrays, sources: Mapping[int, Fragment], pieces: Pieces) -> None:
        """Take in a batch of frames, [slots, rows, steps, ...]."""
        rewards, done, kept_before = self._rewards_of(sources[0]), arrays[NEXT_DONE][..., 0], self._kept
        totals, (_, rows, steps) = rewards.add_up(arrays, pieces), done.shape
        is_running, first_ids, last_ids = ~done[..., -1], arrays[TRAJ_IDS][..., 0], arrays[TRAJ_IDS][..., -1].copy()
        began_midway, cuts = np.zeros(len(totals), bool), []
        for stretch, its_sources in in_stretches(sources):
            first_pieces, last_pieces = pieces.first_of_row[stretch], pieces.last_of_row[stretch]
            self._carry_over(its_sources, first_ids[stretch], first_pieces, totals=totals, began_midway=began_midway)
            unfinished = _Unfinished(
                sources=its_sources,
                rewards=rewards,
                is_running=is_running[stretch],
                traj_ids=last_ids[stretch],
                totals=totals[last_pieces],
                began_midway=began_midway[last_pieces],
            )
            for place, source in enumerate(its_sources):
                if source.played is not None:
                    self._follow_played(source, source.played, arrays[TRAJ_IDS][stretch.start + place])
                    continue
                self._unfinished[source.worker] = unfinished, place
                cuts += [(stretch.start + place) * rows * steps + step for step in source.cuts]
        played = {slot: source.played for slot, source in sorted(sources.items()) if source.played is not None}
        if played:
            done = done.copy()
            done[list(played)] = False
        ended = done.take(pieces.last_steps).nonzero()[0]
        if done.size > steps:  # in order of time
            times = (pieces.last_steps[ended] % steps).astype(np.min_scalar_type(steps))  # small ones sort by radix
            ended = ended[times.argsort(kind="stable")]
        at = pieces.last_steps[ended]
        is_cut = began_midway[ended] | np.isin(at, cuts) if cuts else began_midway[ended]
        ends = _ends_at(arrays, at, totals=totals.take(ended, 0), is_cut=is_cut, slots=at // (rows * steps))
        if played:
            of_slots = [_played_ends(each, slot, arrays[TRAJ_IDS][slot]) for slot, each in played.items()]
            ends = _in_order_of_time([ends, *of_slots])
        self._end(ends, sources)
        self._trim(limit=max(_LOGGED, self._kept - kept_before))

    def _follow_played(self, source: Fragment, played: Played, traj_ids: np.ndarray) -> None:
        """Note the running episodes of a worker that adds them up itself, in whatever order they come."""
        before, place = self._unfinished.get(source.worker, (None, 0))
        if before is not None and source.serial < before.sources[place].serial:
            return
        if before is not None and played.began_with_reset:
            self._break_off(before, place, before.is_running[place], _LOST if source.previous is None else _CUT)
        assert self._rewards is not None
        is_running = played.running.totals[None, :, 0] > 0
        unfinished = _Unfinished(
            sources=[source],
            rewards=self._rewards,
            is_running=is_running,
            traj_ids=_ids_of(played.running, traj_ids)[None],
            totals=played.running.totals[None],
            began_midway=np.zeros_like(is_running),
        )
        self._unfinished[source.worker] = unfinished, 0

    def _carry_over(
        self,
        sources: list[Fragment],
        first_ids: np.ndarray,
        first_pieces: np.ndarray,
        *,
        totals: np.ndarray,
        began_midway: np.ndarray,
    ) -> None:
        """Add each row's earlier totals to its first piece, or break its earlier trajectory off if this is another.

        A fragment that stands in may be delivered before those that its worker made earlier. The trajectories that
        follow such a gap are marked in `began_midway`, which is by piece, as `totals` is.
        """
        # By the identity of an earlier record: itself, the places of fragments in it, and those of their successors.
        followed: dict[int, tuple[_Unfinished, list[int], list[int]]] = {}
        for new_place, source in enumerate(sources):
            if source.played is not None:
                continue
            before, place = self._unfinished.get(source.worker, (None, 0))
            if before is None or source.previous != before.sources[place].serial:
                began_midway[first_pieces[new_place]] = ~np.frombuffer(source.starts_trajectory, bool)
                if before is not None:
                    is_replacement = source.previous is None and source.serial > before.sources[place].serial
                    self._break_off(before, place, before.is_running[place], _LOST if is_replacement else _CUT)
                continue
            _, places, new_places = followed.setdefault(id(before), (before, [], []))
            places.append(place)
            new_places.append(new_place)
        for before, places, new_places in followed.values():
            old, new = np.array(places), np.array(new_places)
            goes_on = before.traj_ids[old] == first_ids[new]
            pieces = first_pieces[new][goes_on]
            totals[pieces] += before.totals[old][goes_on]
            began_midway[pieces] = before.began_midway[old][goes_on]
            if (is_cut := before.is_running[old] & ~goes_on).any():
                for place, rows in zip(places, is_cut, strict=True):
                    self._break_off(before, place, rows, _CUT)

    @np.errstate(all="ignore")
    def add_episodes(self, arrays: Arrays, sources: Mapping[int, Fragment], *, has_tasks: bool) -> None:
        """Take in a batch of whole episodes, end to end: [1, 1, steps, ...]."""
        pieces = Pieces(arrays[NEXT_DONE][..., 0])
        last_steps, totals = pieces.last_steps, self._rewards_of(sources[0]).add_up(arrays, pieces)
        ends_of_slots = np.cumsum([sources[slot].layout.steps for slot in sorted(sources)])
        slots, is_cut = np.searchsorted(ends_of_slots, last_steps, side="right"), np.zeros(len(totals), bool)
        ends = _ends_at(arrays, last_steps, totals=totals, is_cut=is_cut, slots=slots)
        self._end(ends, sources, task_ids=arrays[TASK_ID].take(last_steps) if has_tasks else None)
        self._trim(limit=max(_LOGGED, len(totals)))

    def lose(self, worker: int, *, before_serial: int) -> None:
        """No more of the fragments that this worker made before that serial will be delivered."""
        before, place = self._unfinished.get(worker, (None, 0))
        if before is not None and before.sources[place].serial < before_serial:
            del self._unfinished[worker]
            self._break_off(before, place, before.is_running[place], _LOST)
            self._trim(limit=self._limit)

    def pop(self) -> list[dict[str, Any]]:
        log, self._log = self._log, collections.deque()
        dropped, self._kept, self._dropped_from_first = self._dropped_from_first, 0, 0
        with np.errstate(all="ignore"):
            return list(itertools.islice((each for ended in log for each in ended.as_dicts()), dropped, None))

    def _rewards_of(self, source: Fragment) -> Rewards:
        assert source.schema is not None
        if self._rewards is None or self._rewards.schema is not source.schema:
            self._rewards = Rewards(source.schema)
        return self._rewards

    def _end(self, ends: _Ends, sources: Mapping[int, Fragment], *, task_ids: np.ndarray | None = None) -> None:
        """Log and count these trajectories."""
        if not len(ends.totals):
            return
        assert self._rewards is not None
        in_order = [sources[slot] for slot in range(len(sources))]
        ended = _Ended(
            rewards=self._rewards,
            totals=ends.totals,
            traj_ids=ends.traj_ids,
            worker_ids=np.array([source.worker for source in in_order])[ends.slots],
            versions=np.array([source.version for source in in_order])[ends.slots],
            ends=ends.kinds,
            infos={slot: source.final_infos for slot, source in sources.items() if source.final_infos},
            slots=ends.slots,
            task_ids=task_ids,
        )
        self._keep(ended)
        counted = ends.totals if self._counts_cuts else ends.totals[ends.kinds != _CUT]
        latest = counted[-_IN_STATISTICS:]
        self.count(len(counted), self._rewards.as_numbers(latest).tolist(), latest[:, 0].astype(int).tolist())

    def count(self, episodes: int, returns: list[float], lengths: list[int]) -> None:
        """Take episodes into the statistics, with the returns and lengths of the latest of them."""
        self.episodes += episodes
        self.returns.extend(returns)
        self.lengths.extend(lengths)

    def _break_off(self, before: _Unfinished, place: int, chosen: np.ndarray, end: int) -> None:
        """Log the chosen rows' trajectories, which got no further than the fragment at `place`."""
        if not (count := int(chosen.sum())):
            return
        source = before.sources[place]
        infos = list(itertools.compress(unpickled_infos(source.last_infos), chosen)) if source.last_infos else None
        ended = _Ended(
            rewards=before.rewards,
            totals=before.totals[place, chosen],
            traj_ids=before.traj_ids[place, chosen],
            worker_ids=np.full(count, source.worker),
            versions=np.full(count, source.version),
            ends=np.full(count, end),
            infos={} if infos is None else {0: pickle.dumps([infos])},
            slots=np.zeros(count, int),
        )
        self._keep(ended)

    def _keep(self, ended: _Ended) -> None:
        self._log.append(ended)
        self._kept += len(ended)

    def _trim(self, *, limit: int) -> None:
        self._limit = limit
        excess = max(0, self._kept - limit)
        self._kept -= excess
        self.dropped += excess
        self._dropped_from_first += excess
        while self._log and self._dropped_from_first >= len(self._log[0]):
            self._dropped_from_first -= len(self._log.popleft())
