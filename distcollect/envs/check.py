"""A trial run for an env factory."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase

from distcollect.data.arrays import Key, as_key, format_key, leaves
from distcollect.data.keys import DONE
from distcollect.data.spec_trees import leaf_specs, observation_specs
from distcollect.data.specs import TensorSpec
from distcollect.envs.array_env import ArrayEnv
from distcollect.envs.base import EnvBase
from distcollect.envs.batch import Factory, as_factory
from distcollect.envs.creator import EnvCreator, as_array_env
from distcollect.envs.outcome import outcome_role, root_flags
from distcollect.envs.tensordict_adapter import TensorDictAdapter
from distcollect.loop.masks import set_random_actions
from distcollect.shipping.pickling import serialize


def check_env(factory: Factory | EnvBase, steps: int = 50) -> None:
    """Pickle `factory` as a collector would, build its env and take random steps.

    Raises a `ValueError` that lists every place where the env's data disagrees with its specs.

    Args:
        factory: A function or class that makes an env, or a `SerialEnv` or `ParallelEnv` that has not been used yet.
        steps: How many steps to take.

    Example:
        >>> from distcollect import GymEnv, check_env
        >>> check_env(lambda: GymEnv("Pendulum-v1"))
    """
    env = as_array_env(pickle.loads(serialize("the factory", EnvCreator(as_factory(factory))))())
    env.start()
    source: Any = env.env if isinstance(env, TensorDictAdapter) else env
    problems: dict[Key, str] = {}
    try:
        env.schema  # noqa: B018 - checks the specs themselves
        first = source.reset()
        env = as_array_env(source)  # with the specs as that reset left them
        required = observation_specs(env.observation_spec)
        specs = required | leaf_specs(env.state_spec)
        for moment, td in _observations(source, env, first, steps):
            data = {key: value for key, value in leaves(td) if key in specs or outcome_role(key) is None}
            for key in required.keys() - data.keys():
                problems.setdefault(key, f"is in observation_spec, but missing after {moment}")
            for key, value in data.items():
                if key not in specs and source is not env:
                    problems.setdefault(
                        key, f"appears after {moment}, but is in neither observation_spec nor state_spec"
                    )
                elif key in specs and (fault := _fault(specs[key], value)):
                    problems.setdefault(key, f"{fault} after {moment}, but its spec is {specs[key]}")
    finally:
        env.close()
    if problems:
        lines = (f"- {format_key(key)} {problem}" for key, problem in problems.items())
        raise ValueError("\n".join(["the env disagrees with its specs:", *lines]))


def _observations(source: Any, env: ArrayEnv, td: TensorDictBase, steps: int) -> Iterator[tuple[str, TensorDictBase]]:
    """What the env returns, as it is. The stepping loop would refuse or cast what this is to report."""
    dead_ends = any(field.may_be_empty for field in env.schema.fields.values())
    yield "reset", td
    for step in range(steps):
        td = set_random_actions(td, env.action_spec, as_key(env.action_key), strict=not dead_ends)
        following = source.step(td).get("next")
        yield f"step {step + 1}", following
        td = td.exclude("next").update(following.exclude("reward"))
        if root_flags(following, env)[DONE].any():
            td = source.reset(td.set("_reset", following.get("done")) if env.partial_resets else None)
            yield "reset", td.select(*observation_specs(env.observation_spec), strict=False)


def _fault(spec: TensorSpec, value: Any) -> str | None:
    if not isinstance(value, torch.Tensor):
        return None if spec.dtype is None else "is not a tensor"
    if value.shape != spec.shape or value.dtype != spec.dtype:
        return f"has shape {list(value.shape)} and dtype {value.dtype}"
    if value.isnan().any():
        return "holds NaN"
    return None if spec.is_in(value) else "is out of bounds"
