"""Batches of envs made from factories."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from distcollect.arrays import Key
from distcollect.envs.array_env import ArrayEnv
from distcollect.envs.base import observation_specs
from distcollect.envs.creator import EnvCreator, as_array_env, one_each
from distcollect.envs.tape import Tape
from distcollect.seeding import spawn_seeds
from distcollect.specs import CompositeSpec, Device, leaf_specs, stack_specs

Factory = Callable[..., Any]


@dataclass(frozen=True)
class Description:
    """What a batch needs to know about one of its envs."""

    batch_size: tuple[int, ...]
    observation_spec: Any
    action_spec: Any
    state_spec: Any
    action_key: str | Key
    partial_resets: bool

    @staticmethod
    def of(env: ArrayEnv) -> Description:
        if env.dummy_steps:
            raise ValueError("a vector env that cannot reset one env by itself cannot be part of another batch")
        size = tuple(env.batch_size)
        observations = CompositeSpec(observation_specs(env), shape=size)
        state = CompositeSpec(leaf_specs(env.state_spec), shape=size)
        return Description(size, observations, env.action_spec, state, env.action_key, env.partial_resets)


class _Described:
    """An attribute that `_describe` sets when it is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, batch: EnvBatch | None, owner: type) -> Any:
        if batch is None:
            return self
        batch._describe()
        return vars(batch)[self._name]


class EnvBatch(ArrayEnv):
    """Starts on first use. It is pickled as its recipe, so every copy starts afresh."""

    batch_size: Any = _Described()
    observation_spec: Any = _Described()
    action_spec: Any = _Described()
    state_spec: Any = _Described()

    def __init__(
        self,
        num_workers: int,
        create_env_fn: Factory | Sequence[Factory],
        create_env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        use_buffers: bool = True,
        *,
        device: Device = None,
    ) -> None:
        if not isinstance(num_workers, int) or num_workers < 1:
            raise ValueError(f"num_workers must be an integer of at least 1, not {num_workers!r}")
        self.num_workers, self.use_buffers = num_workers, use_buffers
        self.device = torch.device(device or "cpu")
        factories = one_each("create_env_fn", create_env_fn, num_workers)
        options = one_each("create_env_kwargs", create_env_kwargs, num_workers)
        self._creators = [EnvCreator(as_factory(make), kwargs) for make, kwargs in zip(factories, options, strict=True)]
        #: Whether it has been reset, stepped or seeded. Reading its specs does not count.
        self.started = False

    def start(self) -> None:
        self.started = True

    def _describe(self) -> None:
        raise NotImplementedError

    def _adopt(self, parts: Sequence[Description]) -> None:
        for name in ("observation_spec", "action_spec", "state_spec"):
            setattr(self, name, stack_specs([getattr(part, name) for part in parts]))
        self.batch_size = torch.Size((len(parts), *parts[0].batch_size))
        self.action_key = parts[0].action_key
        self.partial_resets = all(part.partial_resets for part in parts)

    def _share(self, rows: list[int], first: int) -> dict[int, list[int]]:
        """`rows` by the number of the env that holds them."""
        each = self.rows // self.num_workers
        shares: dict[int, list[int]] = {}
        for row in rows:
            shares.setdefault((row - first) // each, []).append(row)
        return shares

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank_batch, (type(self), self.num_workers, self._creators, self.use_buffers)


def _blank_batch(cls: type[EnvBatch], count: int, creators: list[EnvCreator], use_buffers: bool) -> EnvBatch:
    batch = cls.__new__(cls)
    EnvBatch.__init__(batch, count, creators, None, use_buffers)
    return batch


def as_factory(entry: Any) -> Any:
    """An unstarted batch as a factory of copies of itself; anything else as it is."""
    if not isinstance(entry, EnvBatch) or entry.started:
        return entry
    rebuild, recipe = entry.__reduce__()
    return functools.partial(rebuild, *recipe)


class SerialEnv(EnvBatch):
    """`num_workers` envs stepped one after another in this process."""

    @functools.cached_property
    def _envs(self) -> list[ArrayEnv]:
        return [as_array_env(create()) for create in self._creators]

    @functools.cached_property
    def _steppers(self) -> list[tuple[Any, int]]:
        return [(env.step_into, i * env.rows) for i, env in enumerate(self._envs)]

    def _describe(self) -> None:
        self._adopt([Description.of(env) for env in self._envs])

    def _set_seed(self, seed: int) -> None:
        self.start()
        for env, own in zip(self._envs, spawn_seeds(seed, self.num_workers), strict=True):
            env.set_seed(own)

    def reset_into(self, tape: Tape, t: int, rows: list[int], first: int) -> None:
        self.start()
        for i, share in self._share(rows, first).items():
            env = self._envs[i]
            env.reset_into(tape, t, share, first + i * env.rows)

    def step_into(self, tape: Tape, t: int, actions: Any, first: int) -> list[int]:
        ended: list[int] = []
        for step, offset in self._steppers:
            ended += step(tape, t, actions, first + offset)
        return ended

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        self.start()
        return [result for env in self._envs for result in env.call(name, *args, **kwargs)]

    def close(self) -> None:
        vars(self).pop("_steppers", None)
        for env in vars(self).pop("_envs", ()):
            env.close()
        self.started = False
