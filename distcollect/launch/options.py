"""The names of job parameters, and the values that each takes however a user types them."""

from __future__ import annotations

import argparse
import difflib
import math
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

ADDITIONAL = "additional_parameters"
#: The parameters of submitit's `SlurmExecutor`.
SUBMITIT_PARAMETERS = frozenset(
    """account additional_parameters array_parallelism comment constraint cpus_per_gpu cpus_per_task dependency exclude
    exclusive gpus_per_node gpus_per_task gres job_name mail_type mail_user mem mem_per_cpu mem_per_gpu nodelist nodes
    ntasks_per_node partition qos setup signal_delay_s srun_args stderr_to_stdout teardown time use_srun wckey
    """.split()  # noqa: SIM905
)
# The other options of sbatch from 22.05 to 26.05: those that need a value, and those that may stand alone.
_SBATCH_VALUES = frozenset(
    """acctg_freq batch bb bbf begin chdir cluster_constraint clusters container container_id container_type core_spec
    cores_per_socket cpu_freq deadline delay_boot distribution error export export_file extra extra_node_info gid
    gpu_bind gpu_freq gpus gpus_per_socket gres_flags hint input kill_on_invalid_dep licenses mcs_label mem_bind
    mem_update mincpus network nodefile ntasks ntasks_per_core ntasks_per_gpu ntasks_per_socket open_mode output power
    prefer priority profile reservation resources segment signal sockets_per_node switches thread_spec threads_per_core
    time_min tmp tres_bind tres_per_task uid wait_all_nodes
    """.split()  # noqa: SIM905
)
_SBATCH_FLAGS = frozenset(
    """consolidate_segments contiguous get_user_env hold ignore_pbs nice no_kill no_requeue oom_kill_step overcommit
    oversubscribe propagate reboot requeue resv_ports spread_job spread_segments stepmgr use_min_nodes verbose
    """.split()  # noqa: SIM905
)
#: The command that runs Python in a job. submitit takes it in its executor's constructor.
PYTHON = "python"
_KNOWN = SUBMITIT_PARAMETERS | {PYTHON} | _SBATCH_VALUES | _SBATCH_FLAGS
_FLAGS = _SBATCH_FLAGS | {"exclusive", "use_srun", "stderr_to_stdout"}
_SYNONYMS = {
    "cluster": "clusters",
    "mem_gb": "mem",
    "name": "job_name",
    "num_gpus": "gpus_per_node",
    "tasks_per_node": "ntasks_per_node",
    "timeout_min": "time",
}
_IGNORED = {"parsable", "quiet"}  # they only change what sbatch prints, and we read that
_REFUSED = {
    "array": "the nodes are the job array; array_parallelism limits how many run at once",
    "wrap": "the job's command is ours; setup takes commands to run before it",
    "wait": "sbatch must return while the job runs",
    "test_only": "no job would start; `distcollect doctor` tries one",
}
_SHELL_LINES = ("setup", "teardown")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def normalise(parameters: Mapping[str, Any], *, argument: str = "slurm_kwargs") -> dict[str, Any]:
    """The same parameters, flat, each under sbatch's name and with a value of the type that submitit expects.

    Args:
        parameters: As the user gave them. None means unset, as in submitit.
        argument: What to call them in an error.
    """
    if not isinstance(parameters, Mapping):
        raise TypeError(f"{argument} must be a dict, such as {{'slurm_partition': 'gpu'}}, not {parameters!r}")
    result: dict[str, Any] = {}
    additional: dict[str, Any] = {}
    # As in submitit, "slurm_time" wins over "timeout_min", and an additional parameter over both.
    for key, value in sorted(parameters.items(), key=lambda item: str(item[0]).startswith("slurm_")):
        name = _bare(key)
        if value is None or name.startswith("local_"):
            continue
        if name == ADDITIONAL:
            additional |= _additional(value, argument)
        elif name in _KNOWN or name in _SYNONYMS or name in _IGNORED or name in _REFUSED:
            result |= _entry(name, value, argument)
        else:
            raise ValueError(_unknown(key, argument))
    return result | additional


def _bare(key: object) -> str:
    return str(key).strip().lstrip("-").replace("-", "_").removeprefix("slurm_")


def _unknown(key: object, argument: str) -> str:
    names = sorted([*_KNOWN, *_SYNONYMS])
    prefix = "slurm_" if str(key).startswith("slurm_") else ""
    guesses = [f"Did you mean {prefix + name!r}? " for name in difflib.get_close_matches(_bare(key).lower(), names, 1)]
    return (
        f"{argument} has an unknown parameter {key!r}. {''.join(guesses)}"
        f"A site's own options go in {ADDITIONAL}. These are known, with or without 'slurm_': {', '.join(names)}"
    )


def _additional(options: Any, argument: str) -> dict[str, Any]:
    if not isinstance(options, Mapping):
        raise TypeError(f"{argument} has {ADDITIONAL}={options!r}, which must be a dict, such as {{'nice': 5}}")
    result: dict[str, Any] = {}
    for key, value in options.items():
        name = str(key).lstrip("-").replace("-", "_")
        if not re.fullmatch(r"[\w.]+", name):
            raise ValueError(f"{argument} has {key!r} in {ADDITIONAL}, which is not the name of an option")
        if value is not None:
            result |= _entry(name, value, argument)
    return result


def _entry(name: str, value: Any, argument: str) -> dict[str, Any]:
    if name in _REFUSED:
        raise ValueError(f"{argument} cannot have {name!r}: {_REFUSED[name]}")
    if name in _IGNORED:
        return {}
    if name == "mem_gb":
        return {"mem": f"{round(_number(name, value, argument) * 1024)}MB"}
    name = _SYNONYMS.get(name, name)
    value = _typed(name, value, argument)
    if name not in _SHELL_LINES and isinstance(value, str) and re.search(r"[\n\r\0]", value):
        raise ValueError(f"{argument} has a line break in {name!r}, which a batch script cannot hold")
    return {"no_requeue": True} if name == "requeue" and value is False else {name: value}


def _typed(name: str, value: Any, argument: str) -> Any:
    is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    if name in _SHELL_LINES:
        return [str(line) for line in value] if is_list else [str(value)]
    if name == PYTHON:
        return _command(shlex.join(map(str, value)) if is_list else str(value).strip(), argument)
    if name == "srun_args":
        return [str(word) for word in value] if is_list else shlex.split(str(value))
    if name in ("array_parallelism", "signal_delay_s"):
        return math.ceil(_number(name, value, argument))
    if name == "time" and re.fullmatch(r"\d+(\.\d*)?", str(value).strip()):
        return math.ceil(float(value))
    if name in _FLAGS and name not in ("nice", "resv_ports", "oom_kill_step") and str(value) in ("0", "1"):
        return str(value) == "1"
    if name in _FLAGS:
        return _BOOLEANS.get(str(value).lower(), value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if is_list:
        return ",".join(map(str, value))
    return value if isinstance(value, int) else str(value)


def _command(text: str, argument: str) -> str:
    try:
        if shlex.split(text):
            return text
        problem = "it is empty"
    except ValueError as error:
        problem = str(error).lower()
    raise ValueError(
        f"{argument} has {PYTHON}={text!r}, which is no command ({problem}): "
        "give one such as 'apptainer exec image.sif python'"
    )


def _number(name: str, value: Any, argument: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"{argument} has {name}={value!r}, which must be a plain number, such as 4")
    return number


def add_slurm_argument(parser: argparse.ArgumentParser) -> None:
    """Give a script the repeatable flag `--slurm KEY=VALUE`, which fills the dict `args.slurm_kwargs`.

    A key is any of submitit's parameters or sbatch's options, with or without `slurm_`. A switch such as `exclusive`
    needs no value, and `setup`, `teardown` and `srun_args` add up. A site's own option is written
    `additional_parameters=KEY=VALUE`. A wrong key ends the script with a list of the right ones.

    Args:
        parser: The script's parser.

    Example:
        >>> import argparse
        >>> from distcollect import add_slurm_argument
        >>> parser = argparse.ArgumentParser()
        >>> add_slurm_argument(parser)
        >>> parser.parse_args(["--slurm", "account=projb", "--slurm", "time=30"]).slurm_kwargs
        {'slurm_account': 'projb', 'slurm_time': 30}
    """
    parser.add_argument(
        "--slurm",
        metavar="KEY=VALUE",
        dest="slurm_kwargs",
        action=_AddParameter,
        default={},
        help="a parameter of the SLURM jobs, such as account=projb or time=30; may be repeated",
    )


class _AddParameter(argparse.Action):
    """Adds one KEY=VALUE to the parameters that were given before it."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        try:
            given = normalise(_parse_pair(values), argument="--slurm")
        except ValueError as error:
            parser.error(str(error))
        parameters = dict(getattr(namespace, self.dest))
        for name, value in given.items():
            if name not in _KNOWN:
                name, value = ADDITIONAL, {**parameters.get(f"slurm_{ADDITIONAL}", {}), name: value}
            elif isinstance(value, list):
                value = [*parameters.get(f"slurm_{name}", []), *value]
            parameters[f"slurm_{name}"] = value
        setattr(namespace, self.dest, parameters)


def _parse_pair(text: str) -> dict[str, Any]:
    key, equals, value = text.partition("=")
    name = _bare(key)
    if name == ADDITIONAL and value:
        option, equals, value = value.partition("=")
        return {key: {option: value if equals else True}}
    if not equals and name not in _FLAGS and (name in _KNOWN or name in _SYNONYMS):
        raise ValueError(f"--slurm {key} needs a value: write {key}=VALUE")
    if equals and not value and (name in _KNOWN or name in _SYNONYMS):
        return {}  # as from an unset shell variable
    return {key: value if equals else True}
