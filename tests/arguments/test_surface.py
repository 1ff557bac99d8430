"""What `help()`, an editor and a type checker show of the public names."""

import dataclasses
import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest

import distcollect as dc
from distcollect.arguments import options
from tests.fakes import Count
from tests.helpers import ROOT, python

PUBLIC = {thing.__name__: thing for name in dc.__all__ if callable(thing := getattr(dc, name))}
COLLECTORS = [thing for name, thing in PUBLIC.items() if name.endswith("Collector")]
NEED_EXTRAS = {"BraxEnv", "DMControlEnv", "JumanjiEnv", "MultiThreadedEnv", "PettingZooWrapper"}


def documented_arguments(thing):
    section = re.search(r"^Args:\n((?:    .*\n?)+)", inspect.getdoc(thing) or "", re.M)
    return re.findall(r"^    \**(\w+):", section[1], re.M) if section else []


def assert_is_described(thing):
    parameters = [each for each in inspect.signature(thing).parameters.values() if each.name != "self"]
    assert sorted(documented_arguments(thing)) == sorted(each.name for each in parameters), thing
    assert [each.name for each in parameters if each.annotation is inspect.Parameter.empty] == [], thing


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_typed_and_described(name):
    assert_is_described(PUBLIC[name])


@pytest.mark.parametrize("cls", COLLECTORS)
def test_a_collector_hides_no_argument_and_describes_those_of_its_methods(cls):
    assert all(each.kind is not each.VAR_KEYWORD for each in inspect.signature(cls).parameters.values())
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_"):
            assert_is_described(method)


@pytest.mark.parametrize("cls", COLLECTORS)
def test_signatures_have_the_defaults_of_the_options(cls):
    parameters = inspect.signature(cls).parameters
    for group in options.GROUPS:
        fields = dataclasses.fields(group)
        shared = [field.name for field in fields if field.name not in ("sync", "backend")]
        assert len({name in parameters for name in shared}) == 1, f"only some of {group.__name__}"
        for field in (field for field in fields if field.name in parameters):
            required = field.default is dataclasses.MISSING
            assert parameters[field.name].default == (inspect.Parameter.empty if required else field.default)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.full) if name in NEED_EXTRAS else name for name in PUBLIC]
)
def test_the_example_runs(name):
    if name == "BraxEnv":
        importlib.import_module("brax.envs")  # which prints
    docstring = inspect.getdoc(PUBLIC[name])
    example = doctest.DocTestParser().get_doctest(docstring, {"__name__": "__main__"}, name, None, None)
    assert "\nExample:\n" in docstring and example.examples
    report = []
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example, out=report.append)
    assert not result.failed, "".join(report)


@pytest.mark.parametrize(
    ("cls", "keyword", "advice"),
    [
        (dc.DistributedDataCollector, "lancher", "did you mean 'launcher'"),
        (dc.RPCDataCollector, "device", r'collector_kwargs=\{"device": "cuda:0"\}.* storing_device='),
        (dc.DistributedSyncDataCollector, "slurm_partition", r"slurm_kwargs=\{'slurm_partition'"),
        (dc.DistributedSyncDataCollector, "slurm_kwarg", "did you mean 'slurm_kwargs'"),
        (dc.DistributedDataCollector, "partition", r"slurm_kwargs=\{'partition'"),
        (dc.SyncDataCollector, "on_env_error", "other collector classes"),
        (dc.MultiSyncDataCollector, "colour", "use one of create_env_fn, policy, frames_per_batch"),
    ],
)
def test_a_wrong_keyword_names_the_public_class_and_the_way_out(cls, keyword, advice):
    with pytest.raises(TypeError, match=f"^{cls.__name__} got an unexpected keyword argument '{keyword}': .*{advice}"):
        cls([Count], frames_per_batch=1, **{keyword: 0})


@pytest.mark.full
def test_a_type_checker_sees_the_arguments(monkeypatch):
    Path("mine.py").write_text("""
from distcollect import DistributedDataCollector, GymEnv, SerialEnv

envs = [lambda: GymEnv("CartPole-v1")] * 2
DistributedDataCollector(envs, frames_per_batch=8, total_frames=1e6, launcher="mp")
DistributedDataCollector([SerialEnv(2, envs)], frames_per_batch=8, slurm_kwargs={"timeout_min": 5})
DistributedDataCollector(envs, frames_per_batch="8", lancher="mp")
""")
    monkeypatch.setenv("MYPYPATH", str(ROOT))
    # With the settings and the cache of `make lint`, which has read torch already.
    flags = [f"--config-file={ROOT / 'pyproject.toml'}", f"--cache-dir={ROOT / '.mypy_cache'}"]
    errors = re.findall(r"mine.py:(\d+): error: (.*)", python("-m", "mypy", *flags, "mine.py", check=False).stdout)
    assert [line for line, _ in errors] == ["7", "7"], errors
    assert 'Unexpected keyword argument "lancher"' in errors[0][1]
    assert '"frames_per_batch"' in errors[1][1] and 'incompatible type "str"' in errors[1][1]
