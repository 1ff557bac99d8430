"""CUDA's start, cloudpickle, gym's spaces, submitit, and the classes of libraries that we never import."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from distcollect.compat import private_api


def is_a(thing: Any, class_name: str, *, library: str = "") -> bool:
    """Whether `thing` has a class of this name, from a `library` that we need not import."""
    return any(cls.__name__ == class_name and cls.__module__.startswith(library) for cls in type(thing).__mro__)


def when_cuda_starts(function: Callable[[], None]) -> None:
    """Call it at this process's first use of CUDA, or now if that is past."""
    with private_api("torch", "a worker on a GPU"):
        torch.cuda._lazy_call(function)


def as_new_class(reduced: Any) -> Any:
    """cloudpickle's recipe for a class, changed to make a new one. In the same process it would rewrite the old one."""
    with private_api("cloudpickle", "copying a policy", ValueError):
        if reduced is NotImplemented or reduced[0] is not cloudpickle.cloudpickle._make_skeleton_class:
            return reduced
        make, (metaclass, name, bases, namespace, _tracking_id, extra), *rest = reduced
    return make, (metaclass, name, bases, namespace, None, extra), *rest


def reduce_function_by_value(pickler: Any, function: Any) -> Any:
    """What cloudpickle does with a function that the receiver cannot import."""
    with private_api("cloudpickle", "sending a function that uses a global module"):
        return pickler._dynamic_function_reduce(function)


def give_space_a_generator(space: Any, base_class: Any) -> None:
    """Make the generator that a gym space would make on first use. A `Dict`'s own `seed` would reseed its parts."""
    if vars(space).get("_np_random", "unknown") is None:
        base_class.seed(space)


def submitit_batch_script(command: str, *, folder: Path, array_size: int | None, parameters: dict[str, Any]) -> str:
    """The batch script in which submitit runs a shell command. Its public methods only run its own runner."""
    with private_api("submitit", "writing batch scripts"):
        from submitit.slurm.slurm import _make_sbatch_string

        inspect.signature(_make_sbatch_string).bind(command=command, folder=folder, map_count=array_size, **parameters)
    return _make_sbatch_string(command=command, folder=folder, map_count=array_size, **parameters)


def submitit_log(folder: Path, job_id: str) -> Path:
    """Where that script sends the output of a job's first task."""
    return folder / f"{job_id}_0_log.out"
