"""Completes a public collector class: the shared arguments' descriptions, and help with a wrong keyword."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import inspect
import textwrap
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

from distcollect.arguments.options import GROUPS
from distcollect.launch.options import SUBMITIT_PARAMETERS

Class = TypeVar("Class", bound=type)
Function = TypeVar("Function", bound=Callable[..., Any])

_DESCRIPTIONS = {field.name: field.metadata["description"] for group in GROUPS for field in dataclasses.fields(group)}


def public_collector(cls: Class) -> Class:
    """Append the arguments that `options.py` describes to the docstring's `Args:`, and explain unknown keywords."""
    cls.__init__ = _completed(cls, inspect.getattr_static(cls, "__init__"))  # type: ignore[misc]
    return cls


def public_function(function: Function) -> Function:
    """The same for a function."""
    return cast(Function, _completed(function, function))


def _completed(public: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    names = [name for name in inspect.signature(function).parameters if name != "self"]
    if public.__doc__:  # python -OO drops docstrings
        public.__doc__ = _with_shared_arguments(inspect.cleandoc(public.__doc__), names)

    @functools.wraps(function)
    def checking(*args: Any, **kwargs: Any) -> Any:
        for keyword in kwargs:
            if keyword not in names:
                raise TypeError(
                    f"{public.__name__} got an unexpected keyword argument {keyword!r}{_advice(keyword, names)}"
                )
        return function(*args, **kwargs)

    return checking


def _with_shared_arguments(docstring: str, names: list[str]) -> str:
    arguments, example = docstring.split("\n\nExample:")
    shared = [
        textwrap.fill(f"{name}: {_DESCRIPTIONS[name]}", 116, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for name in names
        if name in _DESCRIPTIONS and f"\n    {name}: " not in arguments  # unless the class has its own words for it
    ]
    return "\n".join([arguments, *shared, f"\nExample:{example}"])


def _advice(keyword: str, names: Collection[str]) -> str:
    if keyword in ("device", "devices", "policy_device") and "collector_kwargs" in names:
        return (
            ': to run the policy on the nodes\' GPUs pass collector_kwargs={"device": "cuda:0"}, '
            'and to get batches on the learner\'s pass storing_device="cuda:0"'
        )
    if keyword == "env_device":
        return ": an env chooses its own device, so give that to the env in its factory"
    if keyword in ("trajs_per_batch", "episodes_per_batch", "episodes", "num_episodes"):
        return f": did you mean {'episodes' if 'episodes' in names else 'trajs_per_batch'!r}?"
    if keyword in _DESCRIPTIONS:
        return ": that is an argument of other collector classes, such as DistributedDataCollector"
    is_job_parameter = keyword.startswith("slurm_") or keyword in SUBMITIT_PARAMETERS or keyword == "timeout_min"
    if is_job_parameter and "slurm_kwargs" in names and not _similar(keyword, names, cutoff=0.85):
        return f": job parameters go in slurm_kwargs={{{keyword!r}: ...}}"
    similar = _similar(keyword, names, cutoff=0.6)
    return f": did you mean {similar[0]!r}?" if similar else f": see help(), or use one of {', '.join(names)}"


def _similar(keyword: str, names: Collection[str], *, cutoff: float) -> list[str]:
    return difflib.get_close_matches(keyword, list(names), n=1, cutoff=cutoff)
