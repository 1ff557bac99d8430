"""Draws the user's tasks a batch at a time, and checks them."""

from __future__ import annotations

import copy
import itertools
import reprlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData

from distcollect.batches import checksums
from distcollect.data.arrays import OBJECT, Arrays, Key, as_key, blank, format_key, to_array
from distcollect.data.group import EnvKwargs, Group, Start
from distcollect.data.keys import FLAGS, IS_INIT, REWARD, STEP_COUNT
from distcollect.data.widening import OBJECTS, Form, common_form, holds
from distcollect.shipping.pickling import serialize
from distcollect.util import checks

_RESERVED = {("next",), ("collector",), ("action",), REWARD, IS_INIT, STEP_COUNT, *FLAGS}
_NO_START = Start()
_MOST_TASKS_SHOWN = 8
_SHORT = reprlib.Repr()
_SHORT.maxother = 100


@dataclass(frozen=True, kw_only=True)
class TaskBatch:
    """The tasks of one batch."""

    first_task: int
    starts: list[Start]
    #: Each task's. Equal ones are one object.
    env_kwargs: list[EnvKwargs | None]
    #: The entries that are inputs of the policy: [tasks, ...].
    inputs: Arrays
    #: Of the run's tasks up to its last, so that a resume can tell whether the tasks repeat.
    checksum: int

    def __len__(self) -> int:
        return len(self.starts)

    def part(self, start: int, count: int) -> TaskBatch:
        """Up to `count` tasks from the place `start` on."""
        own = slice(start, start + count)
        inputs = {key: values[own] for key, values in self.inputs.items()}
        return replace(
            self,
            first_task=self.first_task + start,
            starts=self.starts[own],
            env_kwargs=self.env_kwargs[own],
            inputs=inputs,
        )

    def groups(self, size: int) -> list[Group]:
        """The batch in groups of `size` episodes. The last may be short."""
        return [self.group(range(first, min(first + size, len(self)))) for first in range(0, len(self), size)]

    def group(self, places: Sequence[int]) -> Group:
        try:
            pickled = self._pickled(places)
        except TypeError:
            for place in places:  # so that the error names the one at fault
                self._pickled([place])
            raise
        # A worker whose group has several episodes refuses any of these.
        env_kwargs = next(filter(None, (self.env_kwargs[place] for place in places)), None)
        return Group(first_task=self.first_task + places[0], size=len(places), pickled=pickled, env_kwargs=env_kwargs)

    def _pickled(self, places: Sequence[int]) -> bytes | None:
        starts = [self.starts[place] for place in places]
        inputs = {key: values[list(places)] for key, values in self.inputs.items()}
        if not inputs and all(start is _NO_START for start in starts):
            return None
        return serialize(_numbers(self.first_task + places[0], len(places)), (starts, inputs))

    def describe(self, group: Group) -> str:
        """A group's tasks for an error message, such as "tasks 4 to 5: {'seed': 7}, {'seed': 8}"."""
        numbers, first = _numbers(group.first_task, group.size), group.first_task - self.first_task
        if group.pickled is None and group.env_kwargs is None:
            return numbers
        places = range(first, first + group.size)
        shown = [self.show(place) for place in places[:_MOST_TASKS_SHOWN]]
        return f"{numbers}: {', '.join(shown + ['...'] * (group.size > len(shown)))}"

    def show(self, place: int) -> str:
        start = self.starts[place]
        given = {"seed": start.seed, "options": start.options, "env_kwargs": self.env_kwargs[place]}
        entries = {name: value for name, value in given.items() if value is not None}
        inputs = {".".join(key): values[place : place + 1].tolist()[0] for key, values in self.inputs.items()}
        return _SHORT.repr(entries | inputs)


class Tasks:
    """Every task has the same inputs, whose shapes and dtypes are those that hold the first batch's.

    Args:
        tasks: The user's iterable. None stands for endless empty tasks.
        batch_size: How many tasks make a batch.
        in_rounds: Whether each batch numbers its tasks from 0, and so has the same seeds.
    """

    def __init__(self, tasks: Iterable[Any] | None, *, batch_size: int, in_rounds: bool = False) -> None:
        self._tasks, self.batch_size, self.in_rounds = tasks, batch_size, in_rounds
        self._iterator: Iterator[Any] | None = None
        self._forms: dict[Key, Form] | None = None
        self._drawn = 0
        #: Of the tasks that have been drawn.
        self._checksum = 0
        self._last: Any = {}

    def _take(self, count: int) -> Iterator[Any]:
        if self._iterator is None:
            assert self._tasks is not None
            self._iterator = iter(self._tasks)
        for task in itertools.islice(self._iterator, count):
            self._drawn, self._last = self._drawn + 1, task
            if not isinstance(task, Mapping) or len(task.keys()):  # an empty task is as good as none
                self._checksum = checksums.checksum(task, self._checksum)
            yield task

    def skip_to(self, task_id: int, *, checksum: int, is_of_last_task: bool) -> None:
        """Draw and discard the tasks that were delivered before a resume, and compare them with their `checksum`."""
        if task_id == 0:
            return
        self.draw(min(task_id, self.batch_size))  # which fixes the forms as it did before
        if self._tasks is None:
            self._drawn = task_id
        else:
            for _ in self._take(task_id - self._drawn):
                pass
        if self._drawn < task_id:
            raise ValueError(
                f"the checkpoint is at task {task_id}, but tasks ended after {self._drawn}: "
                "give the same tasks again, from their beginning"
            )
        if checksum == (_checksum_of_format_2(self._last, task_id - 1) if is_of_last_task else self._checksum):
            return
        problem = (
            f"the first {task_id} tasks are not those that were delivered before the resume, so tasks may be repeated "
            "or skipped: give the same tasks in the same order, and seed any shuffling"
        )
        if count_tasks(self._tasks) is not None:
            raise ValueError(f"{problem}. If they are meant to differ, pass tasks=iter(tasks)")
        warnings.warn(problem, stacklevel=1)  # a generator may choose its tasks from the results so far

    def draw(self, count: int | None = None) -> TaskBatch | None:
        """The next batch's tasks, or None if there are no more."""
        first, count = 0 if self.in_rounds else self._drawn, count or self.batch_size
        if self._tasks is None:
            self._drawn += count
            return TaskBatch(
                first_task=first,
                starts=[_NO_START] * count,
                env_kwargs=[None] * count,
                inputs={},
                checksum=self._checksum,
            )
        # Each is copied before the next is drawn, since a generator may yield one dict again and again.
        starts, env_kwargs = list[Start](), []
        inputs: dict[Key, list[Any]] = {key: [] for key in self._forms or ()}
        distinct: dict[EnvKwargs | None, EnvKwargs | None] = {}
        for task_id, task in enumerate(self._take(count), first):
            start, its_inputs = _parse(task, task_id)
            if self._forms is None and not starts:
                inputs = {key: [] for key in its_inputs}
            if differing := sorted(its_inputs.keys() ^ inputs.keys()):
                raise ValueError(
                    f"task {task_id} and task 0 differ in whether they have {format_key(differing[0])}: "
                    'apart from "seed", "options" and "env_kwargs", every task needs the same entries'
                )
            starts.append(start)
            for key, value in its_inputs.items():
                inputs[key].append(value)
            env_kwargs.append(distinct.setdefault(its_own := _env_kwargs(task, task_id), its_own))
        if not starts:
            return None
        stacked = self._stack(inputs, first=first, count=len(starts))
        return TaskBatch(
            first_task=first, starts=starts, env_kwargs=env_kwargs, inputs=stacked, checksum=self._checksum
        )

    def _stack(self, inputs: dict[Key, list[Any]], *, first: int, count: int) -> Arrays:
        numbers = {key: list(map(_as_numbers, values)) for key, values in inputs.items()}
        if self._forms is None:
            self._forms = {key: _common_form(arrays) for key, arrays in numbers.items()}
        columns = {key: blank((count, *shape), dtype) for key, (shape, dtype) in self._forms.items()}
        for key, column in columns.items():
            for place, array in enumerate(numbers[key]):
                if column.dtype == OBJECT:
                    value = inputs[key][place]
                    column[place] = value.data if isinstance(value, NonTensorData) else value
                elif array is not None and array.shape == column.shape[1:] and holds(column.dtype, array):
                    column[place] = array
                else:
                    raise ValueError(
                        f"{format_key(key)} has shape {list(column.shape[1:])} and dtype {column.dtype} in the first "
                        f"batch's tasks, which cannot hold task {first + place}'s {reprlib.repr(inputs[key][place])}: "
                        "give it one shape and type in every task, or make it an object with tensordict's NonTensorData"
                    )
        return columns


def count_tasks(tasks: Iterable[Any] | None) -> int | None:
    """How many there are, if the iterable says."""
    try:
        return len(tasks) if isinstance(tasks, Sized) else None
    except TypeError:  # a DataLoader has a length only if its data set has
        return None


def _parse(task: Any, task_id: int) -> tuple[Start, dict[Key, Any]]:
    if not isinstance(task, Mapping):
        raise TypeError(f"each task must be a dict, such as {{'seed': 3}}, but task {task_id} is {reprlib.repr(task)}")
    entries = dict(task.items())
    seed, options = entries.pop("seed", None), entries.pop("options", None)
    entries.pop("env_kwargs", None)
    if isinstance(seed, torch.Tensor | np.ndarray) and seed.ndim == 0:
        seed = seed.item()
    seed = None if seed is None else checks.integer(f"the seed of task {task_id}", seed, 0)
    inputs = dict(_leaves(entries, (), task_id))
    for key in inputs:
        if key[:1] in _RESERVED:
            raise ValueError(f"task {task_id} has an entry {key[0]!r}, which batches use for something else: rename it")
    is_plain = seed is None and options is None
    return _NO_START if is_plain else Start(seed=seed, options=own_copy(options, task_id)), inputs


def _env_kwargs(task: Mapping[str, Any], task_id: int) -> EnvKwargs | None:
    if (given := task.get("env_kwargs", None)) is None:
        return None
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in list(given.keys())):
        raise TypeError(
            f'the "env_kwargs" of task {task_id} must be a dict of keyword arguments, not {reprlib.repr(given)}'
        )
    given = dict(sorted(given.items()))
    return EnvKwargs(pickled=serialize(f"task {task_id}", given), text=reprlib.repr(given)) if given else None


def have_env_kwargs(tasks: Iterable[Any] | None) -> bool | None:
    """None if that is not known, since a task is drawn no earlier than it is needed."""
    if tasks is not None and not isinstance(tasks, list | tuple):
        return None
    return any(isinstance(task, Mapping) and task.get("env_kwargs", None) is not None for task in tasks or ())


def _numbers(first: int, count: int) -> str:
    return f"task {first}" if count == 1 else f"tasks {first} to {first + count - 1}"


def _checksum_of_format_2(task: Any, task_id: int) -> int:
    start, inputs = _parse(task, task_id)
    is_empty = start is _NO_START and not inputs
    return 0 if is_empty else checksums.checksum_of_format_2([start.seed, start.options, inputs])


def _leaves(entries: Mapping[Any, Any], prefix: Key, task_id: int) -> Iterator[tuple[Key, Any]]:
    for name, value in entries.items():
        if not _is_key(name):
            raise TypeError(f"the entries of a task must have strings as their names, but task {task_id} has {name!r}")
        if isinstance(value, Mapping) and len(value) and all(map(_is_key, value.keys())):
            yield from _leaves(value, (*prefix, *as_key(name)), task_id)
        else:
            yield (*prefix, *as_key(name)), own_copy(value, task_id)


def _is_key(name: Any) -> bool:
    return isinstance(name, str) or (isinstance(name, tuple) and bool(name) and all(isinstance(n, str) for n in name))


def own_copy(value: Any, task_id: int) -> Any:
    """A copy of a task, or of one of its entries."""
    try:
        return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else copy.deepcopy(value)
    except Exception as error:
        raise TypeError(
            f"task {task_id} cannot be copied ({error}): make what cannot be pickled where it is used"
        ) from error


def _as_numbers(value: Any) -> np.ndarray | None:
    """`value` as an array, unless it is text or another object. Python's floats become float32, as in torch."""
    if isinstance(value, torch.Tensor):
        return to_array(value)
    if not isinstance(value, int | float | list | tuple | np.generic | np.ndarray):
        return None
    try:
        array = np.asarray(value)
    except ValueError:  # a ragged list
        return None
    if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
        array = array.astype(np.float32)
    return array if array.dtype.kind in "biuf" else None


def _common_form(arrays: list[np.ndarray | None]) -> Form:
    numbers = [array for array in arrays if array is not None]
    return common_form(numbers, leading=0) if len(numbers) == len(arrays) else OBJECTS
