"""What `SerialEnv` and `ParallelEnv` share: a batch of envs that is made from factories on first use."""

from __future__ import annotations

import functools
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
from distcollect.util import checks

Factory = Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class Description:
    """What a batch needs to know about one of its envs."""

    batch_size: tuple[int, ...]
    observation_spec: TensorSpec
    action_spec: TensorSpec
    state_spec: TensorSpec
    action_key: str | Key
    partial_resets: bool
    normalising_wrapper: str | None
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
            normalising_wrapper=env.normalising_wrapper,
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


class EnvBatch(ArrayEnv):
    """Starts on first use. It is pickled as its recipe, so every copy starts afresh."""

    batch_size: torch.Size = _described()
    observation_spec: TensorSpec = _described()
    action_spec: TensorSpec = _described()
    state_spec: TensorSpec = _described()
    action_key: str | Key = _described()
    schema: Schema = _described()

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
        #: Whether it has been reset, stepped or seeded. Reading its specs does not count.
        self.started = False

    @property
    def num_workers(self) -> int:
        """The number of envs, under the name of the argument."""
        return self.num_envs

    def start(self) -> None:
        self.started = True

    def _describe(self) -> None:
        raise NotImplementedError

    def _adopt(self, parts: Sequence[Description]) -> None:
        for name in ("observation_spec", "action_spec", "state_spec"):
            setattr(self, name, stack_specs([getattr(part, name) for part in parts]))
        self.batch_size = torch.Size((len(parts), *parts[0].batch_size))
        self.action_key = parts[0].action_key
        self.schema = parts[0].schema  # a field describes one row, so stacking changes none
        self.partial_resets = all(part.partial_resets for part in parts)
        self.can_step_some = all(math.prod(part.batch_size) == 1 for part in parts)
        self.normalising_wrapper = next(filter(None, (part.normalising_wrapper for part in parts)), None)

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
        return _unstarted_batch, (type(self), self.num_envs, self._creators, self.use_buffers)


def _unstarted_batch(cls: type[EnvBatch], count: int, creators: list[EnvCreator], use_buffers: bool) -> EnvBatch:
    batch = cls.__new__(cls)
    EnvBatch.__init__(batch, count, creators, None, use_buffers)
    return batch


def as_factory(entry: Any) -> Any:
    """An unstarted batch as a factory of copies of itself; anything else as it is."""
    if not isinstance(entry, EnvBatch) or entry.started:
        return entry
    rebuild, recipe = entry.__reduce__()
    return functools.partial(rebuild, *recipe)
