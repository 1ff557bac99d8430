"""What `SerialEnv` and `ParallelEnv` share: a batch of envs that is made from factories on first use."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from distcollect.data.arrays import Key
from distcollect.data.group import Start
from distcollect.data.schema import Schema
from distcollect.data.spec_trees import composite_of, leaf_specs, observation_specs, spec_groups, stack_specs
from distcollect.data.specs import Device, TensorSpec
from distcollect.envs.array_env import ArrayEnv
from distcollect.envs.creator import EnvCreator, one_each
from distcollect.envs.native import NativeEnv
from distcollect.process.worker_info import get_worker_info
from distcollect.util import checks

Factory = Callable[..., Any]
_SPECS = ("observation_spec", "action_spec", "state_spec")
#: What a batch sets on itself, besides the attributes that our classes name.
_SET_ON_INSTANCES = {"num_envs", "use_buffers", "device", "started", "_creators", "_adopted", "_worker"}


@dataclass(frozen=True, kw_only=True)
class Description:
    """What a batch needs to know about one of its envs."""

    batch_size: tuple[int, ...]
    observation_spec: TensorSpec
    action_spec: TensorSpec
    state_spec: TensorSpec
    action_key: str | Key
    partial_resets: bool
    schema: Schema

    @staticmethod
    def of(env: ArrayEnv) -> Description:
        if env.dummy_steps:
            raise ValueError("a vector env that cannot reset one env by itself cannot be part of another batch")
        size, observed, state = tuple(env.batch_size), env.observation_spec, env.state_spec
        return Description(
            batch_size=size,
            observation_spec=composite_of(observation_specs(observed), size, spec_groups(observed, len(size))),
            action_spec=env.action_spec,
            state_spec=composite_of(leaf_specs(state), size, spec_groups(state, len(size))),
            action_key=env.action_key,
            partial_resets=env.partial_resets,
            schema=env.schema,
        )


class _Described:
    """An attribute that `_describe` sets when it is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, batch: EnvBatch | None, owner: type) -> Any:
        if batch is None:
            return self
        batch._describe()
        return vars(batch)[self._name]


def _described() -> Any:
    """A `_Described`, in the place of an attribute of any type."""
    return _Described()


class EnvBatch(NativeEnv):
    """Starts on first use. It is pickled as its recipe and the user's attributes, so every copy starts afresh."""

    batch_size: torch.Size = _described()
    observation_spec: TensorSpec = _described()
    action_spec: TensorSpec = _described()
    state_spec: TensorSpec = _described()
    action_key: str | Key = _described()
    schema: Schema = _described()
    #: The envs that took part in the latest reset.
    _last_reset: Sequence[int] = ()

    def __init__(
        self,
        num_workers: int,
        create_env_fn: Factory | Sequence[Factory],
        create_env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        use_buffers: bool = True,
        *,
        device: Device = None,
    ) -> None:
        self.num_envs = checks.integer("num_workers", num_workers, 1)
        self.use_buffers = use_buffers
        self.device = torch.device(device or "cpu")
        factories = one_each("create_env_fn", create_env_fn, self.num_envs)
        options = one_each("create_env_kwargs", create_env_kwargs, self.num_envs)
        self._creators = [EnvCreator(as_factory(make), kwargs) for make, kwargs in zip(factories, options, strict=True)]
        #: That of the factory that made it. Its envs are made later.
        self._worker = get_worker_info()
        #: Whether it has been reset, stepped or seeded. Reading its specs does not count.
        self.started = False
        #: Each spec that was taken from the envs, and its `repr` at that time.
        self._adopted: dict[str, tuple[TensorSpec, str]] = {}

    @property
    def num_workers(self) -> int:
        """The number of envs, under the name of the argument."""
        return self.num_envs

    def start(self) -> None:
        self.started = True

    def _describe(self) -> None:
        raise NotImplementedError

    def _adopt(self, parts: Sequence[Description]) -> None:
        for name in _SPECS:
            spec = stack_specs([getattr(part, name) for part in parts])
            if not self._is_the_users(name):
                setattr(self, name, spec)
                self._adopted[name] = spec, repr(spec)
        self.batch_size = torch.Size((len(parts), *parts[0].batch_size))
        self.action_key = parts[0].action_key
        self.schema = parts[0].schema  # a field describes one row, so stacking changes none
        self.partial_resets = all(part.partial_resets for part in parts)
        self.can_step_some = all(math.prod(part.batch_size) == 1 for part in parts)

    def _adopt_after_reset(self, parts: Mapping[int, Description]) -> None:
        """Take the specs of the envs whose reset has changed some. The other envs will follow at their own reset."""
        self._forget_specs()
        self._adopt([parts.get(i, parts[min(parts)]) for i in range(self.num_envs)])

    def _is_the_users(self, name: str) -> bool:
        """Whether a subclass or a script has given the batch this attribute."""
        if name in _SPECS:
            spec, (adopted, text) = vars(self).get(name), self._adopted.get(name, (None, "None"))
            return spec is not None and (spec is not adopted or repr(spec) != text)
        ours = [cls for cls in type(self).__mro__ if cls.__module__.startswith("distcollect.")]
        is_named = any(name in vars(cls) or name in inspect.get_annotations(cls) for cls in ours)
        return name in ("reward_spec", "done_spec") or not (is_named or name in _SET_ON_INSTANCES)

    @functools.cached_property
    def _rows_per_env(self) -> int:
        """More than 1 if each env is itself a batch."""
        return self.rows // self.num_envs

    def _group_by_env(self, rows: list[int], row_offset: int) -> dict[int, list[int]]:
        """`rows` by the index of the env that holds them."""
        by_env: dict[int, list[int]] = {}
        for row in rows:
            by_env.setdefault((row - row_offset) // self._rows_per_env, []).append(row)
        return by_env

    def _starts_by_env(self, starts: Sequence[Start]) -> dict[int, Sequence[Start]]:
        """The envs that have to be reset for these starts, each with its own."""
        size = self._rows_per_env
        if self.can_step_some:
            return {i: [start] for i, start in enumerate(starts)}
        padded = [*starts, *[Start()] * (self.rows - len(starts))]  # so that a batch inside this one resets every row
        return {i: padded[i * size : (i + 1) * size] for i in range(self.num_envs)}

    def __reduce__(self) -> tuple[Any, ...]:
        return _unstarted_batch, (type(self), self.num_envs, self._creators, self.use_buffers), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if self._is_the_users(name)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def _unstarted_batch(cls: type[EnvBatch], count: int, creators: list[EnvCreator], use_buffers: bool) -> EnvBatch:
    batch = cls.__new__(cls)
    EnvBatch.__init__(batch, count, creators, None, use_buffers)
    return batch


def as_factory(entry: Any) -> Any:
    """An unstarted batch as a factory of copies of itself; anything else as it is."""
    if not isinstance(entry, EnvBatch) or entry.started:
        return entry
    return functools.partial(_copy_of, entry)


def _copy_of(batch: EnvBatch) -> EnvBatch:
    """It shares the factories, as a function that made such a batch would, and has attributes of its own."""
    rebuild, recipe, state = batch.__reduce__()
    fresh: EnvBatch = rebuild(*recipe)
    copies: dict[int, Any] = {id(batch): fresh}
    for name, value in state.items():
        with contextlib.suppress(TypeError, RuntimeError):  # a lock, an open file or a queue is there to be shared
            state[name] = copy.deepcopy(value, copies)
    fresh.__setstate__(state)
    return fresh
