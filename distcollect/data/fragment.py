"""A fragment: a recording packed into one flat buffer, with what the learner must know about it."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from distcollect.data import compression
from distcollect.data.arrays import Arrays, Key, Shape, format_key
from distcollect.data.buffer import BufferLayout
from distcollect.data.keys import NEXT_DONE, NEXT_TERMINATED, NEXT_TRUNCATED, under_next
from distcollect.data.recording import Played, Recording, episode_ends
from distcollect.data.schema import Schema
from distcollect.process.devices import dump_result
from distcollect.util.memory import aligned
from distcollect.util.threads import spread

#: The version stamped on frames of the random warm-up, where no policy acted.
WARM_UP = -1
#: Stands for the data of a fragment that has given it up.
NO_DATA = np.empty(0, np.uint8)
#: What a worker spends its time on. The env's share includes the loop around it.
BUSY_WITH = ("env", "policy", "packing")

#: One array of a recording: a key's value on every step, or its last or final observations.
Part = tuple[Key, Literal["steps", "last", "final"]]
_Forms = dict[Part, tuple[Shape, np.dtype]]
_BYTE = np.dtype(np.uint8)


class Layout(NamedTuple):
    """What it takes, besides the schema, to find each part in one fragment's buffer."""

    rows: int
    steps: int
    episode_ends: int
    #: The sizes of the zstd frames of each compressed part: one for each row of "steps", and otherwise just one.
    compressed: dict[Part, tuple[int, ...]]
    #: The parts that hold objects, which lie here and not in the buffer.
    pickled: dict[Part, bytes]


@dataclass(kw_only=True)
class Fragment:
    """All that a worker produces for one credit. On its way it is given its `schema`, and gives up its `data`."""

    worker: int
    #: The serial of the credit that this fragment answers.
    serial: int
    #: The serial of this worker's fragment before this one, or None if there is none.
    previous: int | None
    #: A bool for each row: whether it starts a trajectory, rather than continuing that of the previous fragment.
    starts_trajectory: bytes
    #: The version of the weights that acted, or `WARM_UP`.
    version: int
    #: As in `Recording`.
    cuts: list[int]
    #: Those of `Recording`, pickled. Each is empty if it has nothing to tell.
    last_infos: bytes
    final_infos: bytes
    #: The seconds that it took, for each of `BUSY_WITH`.
    busy_seconds: tuple[float, float, float]
    #: None if it is that of the previous fragment, as it nearly always is.
    schema: Schema | None
    layout: Layout
    data: np.ndarray
    #: As in `Recording`.
    played: Played | None = None
    #: The pickled `RunningStatistics` of the env's wrappers after the last step, if they have learnt any.
    env_statistics: bytes | None = None
    #: The warning about the first NaN that this worker's env has returned, if that is in this fragment.
    nan_warning: str | None = None


def in_stretches(sources: Mapping[int, Fragment]) -> Iterator[tuple[slice, list[Fragment]]]:
    """A full batch's slots with their fragments, cut wherever a worker comes again, as one that stands in does."""
    start, by_worker = 0, dict[int, Fragment]()
    for slot in range(len(sources)):
        if sources[slot].worker in by_worker:
            yield slice(start, slot), list(by_worker.values())
            start, by_worker = slot, {}
        by_worker[sources[slot].worker] = sources[slot]
    yield slice(start, len(sources)), list(by_worker.values())


def pack(recording: Recording, mode: str | None, allocate: Callable[[int], np.ndarray]) -> tuple[Layout, np.ndarray]:
    """Write a recording into a buffer from `allocate`, with images compressed according to `mode`."""
    parts: dict[Part, np.ndarray] = {}
    for key, array in recording.observations.items():
        parts[key, "steps"] = array
        parts[key, "last"] = recording.last_observations[key]
        parts[key, "final"] = recording.final_observations[key]
    for key, array in recording.columns.items():
        parts[key, "steps"] = array
    for key in recording.palettes.keys() & recording.observations.keys():
        palettes, (end_rows, _) = recording.palettes[key], episode_ends(recording.done())
        parts[key, "last"] = compression.in_colour(parts[key, "last"], palettes)
        parts[key, "final"] = compression.in_colour(parts[key, "final"], palettes[end_rows])

    rows, steps, _ = recording.columns[NEXT_TERMINATED].shape
    ends = len(next(iter(recording.final_observations.values()), ()))
    layout = Layout(rows=rows, steps=steps, episode_ends=ends, compressed={}, pickled={})
    forms = _forms(recording.schema, layout)
    for part, form in forms.items():
        key, which = part
        array = parts[part]
        if which == "steps" and key in recording.palettes:
            frames = list(map(compression.compress_indices, array, recording.palettes[key]))
            layout.compressed[part], parts[part] = _end_to_end(frames)
        elif (array.shape, array.dtype) != form:
            raise ValueError(f"the recorded values of {format_key(key)} do not fit the schema")
        elif array.dtype.hasobject:
            layout.pickled[part] = dump_result(array)
        elif which == "steps":
            if compression.pays(array, mode):
                layout.compressed[part], parts[part] = _end_to_end(list(map(compression.compress, array)))
        elif len(array) and (key, "steps") in layout.compressed:
            layout.compressed[part], parts[part] = _end_to_end([compression.compress(array)])

    buffer = _buffer_layout(forms, layout)
    data = allocate(buffer.size)
    for part, view in buffer.views(data).items():
        view[...] = parts[part]
    return layout, data


def unpack(schema: Schema, packed: Sequence[tuple[Layout, np.ndarray]], out: Arrays) -> None:
    """Fill `out`, which has a contiguous array of [fragments, rows, steps, ...] for fields of `schema.unpacked`.

    It needs the three flags, and an observation's two copies or neither.
    Several fragments must have equally many rows and steps, and no part that is compressed or pickled.
    """
    count, layout = len(packed), packed[0][0]
    if out[NEXT_DONE].shape[1:3] != (layout.rows, layout.steps):
        raise ValueError(f"a fragment of {layout.rows} rows does not fit a batch of {out[NEXT_DONE].shape[1]}")
    reader = _Reader(schema, packed)
    as_rows = {key: array.reshape(count * layout.rows, *array.shape[2:]) for key, array in out.items()}
    for key in filter(out.__contains__, schema.per_step):
        reader.read_steps(key, as_rows[key])
    done = np.logical_or(out[NEXT_TERMINATED], out[NEXT_TRUNCATED], out=out[NEXT_DONE])
    # In the order of the final observations. A search in one dimension is several times quicker than in three.
    by_step = done[..., 0].transpose(0, 2, 1)
    fragments, steps, rows = np.unravel_index(by_step.ravel().nonzero()[0], by_step.shape)
    held, ends = [each.episode_ends for each, _ in packed], np.bincount(fragments, minlength=count).tolist()
    if schema.stored_once and held != ends:
        raise ValueError(f"fragments hold {held} final observations for {ends} episode ends")
    for key in filter(out.__contains__, schema.stored_once):
        after = as_rows[under_next(key)]
        reader.read_steps(key, as_rows[key], later=after[:, :-1])
        after[:, -1] = reader.read((key, "last"))
        if len(steps):
            out[under_next(key)][fragments, rows, steps] = reader.read((key, "final"))


def _forms(schema: Schema, layout: Layout) -> _Forms:
    """The shape and dtype of each part, in the order in which they are stored.

    The final observations come last, so that all else lies at the same place in each of a worker's plain fragments.
    """
    forms: _Forms = {}
    for key, field in schema.fields.items():
        forms[key, "steps"] = (layout.rows, layout.steps, *field.shape), field.dtype
        if field.also_under_next:
            forms[key, "last"] = (layout.rows, *field.shape), field.dtype
    for key, field in schema.stored_once.items():
        forms[key, "final"] = (layout.episode_ends, *field.shape), field.dtype
    return forms


def _buffer_layout(forms: _Forms, layout: Layout) -> BufferLayout[Part]:
    if layout.pickled or layout.compressed:
        forms = {part: form for part, form in forms.items() if part not in layout.pickled}
        forms.update({part: ((sum(sizes),), _BYTE) for part, sizes in layout.compressed.items()})
    return BufferLayout(forms)


def _end_to_end(frames: list[np.ndarray]) -> tuple[tuple[int, ...], np.ndarray]:
    """The sizes of these zstd frames, and the frames as one array."""
    return tuple(map(len, frames)), frames[0] if len(frames) == 1 else np.concatenate(frames)


def _joined_parts(forms: _Forms, packed: Sequence[tuple[Layout, np.ndarray]]) -> dict[Part, np.ndarray]:
    """Each part of several plain fragments, joined along its first dimension. `forms` are those of the first."""
    common = BufferLayout({part: form for part, form in forms.items() if part[1] != "final"})
    stacked = _joined([data[: common.size] for _, data in packed]).reshape(len(packed), common.size)
    parts, starts = {}, [common.size] * len(packed)
    for part, ((length, *shape), dtype) in forms.items():
        item_size = math.prod(shape) * dtype.itemsize
        if part in common.offsets:
            start, count = common.offsets[part], len(packed) * length
            joined = stacked[:, start : start + length * item_size].ravel()
        else:
            stops = [start + each.episode_ends * item_size for start, (each, _) in zip(starts, packed, strict=True)]
            pieces = [data[start:stop] for start, stop, (_, data) in zip(starts, stops, packed, strict=True)]
            joined, count = _joined(pieces), sum(each.episode_ends for each, _ in packed)
            starts = list(map(aligned, stops))
        parts[part] = joined.view(dtype).reshape(count, *shape)
    return parts


def _joined(pieces: list[Any]) -> np.ndarray:
    """Arrays of bytes, end to end. numpy would give up the GIL for each, which costs a busy learner a thread switch."""
    return np.frombuffer(b"".join(pieces), _BYTE)


class _Reader:
    """Reads the parts of one fragment, be they plain, compressed or pickled, or those of several plain ones."""

    def __init__(self, schema: Schema, packed: Sequence[tuple[Layout, np.ndarray]]) -> None:
        self._layout, data = packed[0]
        self._forms = _forms(schema, self._layout)
        if len(packed) == 1:
            self._stored = _buffer_layout(self._forms, self._layout).views(data)
        else:
            self._stored = _joined_parts(self._forms, packed)

    def read(self, part: Part) -> np.ndarray:
        """A plain or pickled part, or one that was compressed as a whole."""
        if part in self._layout.pickled:
            # Unpickled on each read, so that editing an object under "next" leaves the following step's alone.
            objects: np.ndarray = pickle.loads(self._layout.pickled[part])
            return objects
        if part in self._layout.compressed:
            images = np.empty(*self._forms[part])
            compression.decompress(self._stored[part], images)
            return images
        return self._stored[part]

    def read_steps(self, key: Key, out: np.ndarray, later: np.ndarray | None = None) -> None:
        """Fill `out` with a key's value on every step, and `later` with that on all but the first."""
        part: Part = (key, "steps")
        sizes = self._layout.compressed.get(part)
        if sizes is not None:
            self._decompress(np.split(self._stored[part], np.cumsum(sizes[:-1], dtype=int)), out, later)
            return
        _copy(self.read(part), out)
        if later is not None:
            _copy(self.read(part)[:, 1:], later)

    @staticmethod
    def _decompress(frames: list[np.ndarray], out: np.ndarray, later: np.ndarray | None) -> None:
        if len(frames) != len(out):
            raise ValueError(f"a fragment holds {len(frames)} compressed rows of {len(out)}")

        def decompress_rows(start: int, stop: int) -> None:
            for row in range(start, stop):
                compression.decompress(frames[row], out[row], None if later is None else later[row])

        spread(decompress_rows, count=len(out), size=out.nbytes)


def _copy(source: np.ndarray, out: np.ndarray) -> None:
    """`out[...] = source`, for arrays of [rows, steps, ...]."""

    def copy_steps(start: int, stop: int) -> None:
        out[:, start:stop] = source[:, start:stop]

    spread(copy_steps, count=out.shape[1], size=out.nbytes)
