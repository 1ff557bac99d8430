"""What happens when a private API of another library changes."""

import configparser
import re

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from distcollect.compat import WORKING_VERSIONS
from distcollect.compat.others import as_new_class, reduce_function_by_value
from distcollect.compat.tensordicts import call_with_lazy_entries, only_calls_its_module, unchecked_tensordict
from tests.fakes import Count
from tests.helpers import ROOT, assert_equal, collector, workers_alive


@pytest.mark.parametrize("change", ["removed", "new signature"])
def test_tensordicts_are_built_without_the_private_constructor(change, monkeypatch):
    def build():
        inner = unchecked_tensordict({"reward": torch.ones(2, 3, 1)}, (2, 3), cpu, [None, "time"])
        return unchecked_tensordict({"action": torch.eye(2, 3), "next": inner}, (2, 3), cpu, [None, "time"])

    cpu = torch.device("cpu")
    expected = build()
    # tensordict's own code goes on using it, so only the class that compat sees is changed.
    attributes = {} if change == "removed" else {"_new_unsafe": staticmethod(lambda: None)}
    attributes["__new__"] = lambda cls, *args, **kwargs: TensorDict(*args, **kwargs)
    monkeypatch.setattr("distcollect.compat.tensordicts.TensorDict", type("Changed", (), attributes))
    built = build()
    assert_equal(built, expected)
    assert built.names == built["next"].names == [None, "time"] and built.device == cpu


def module(in_keys=("observation",), **options):
    return TensorDictModule(
        torch.nn.Identity(), in_keys if type(in_keys) is dict else [*in_keys], ["action"], **options
    )


def test_only_a_plain_module_is_called_directly():
    assert only_calls_its_module(module())
    hooked, patched = module(), module()
    hooked.register_forward_pre_hook(lambda *_: None)
    patched.forward = lambda td: td
    by_keyword = module({"input": "observation"}, out_to_in_map=True)
    for policy in (hooked, patched, by_keyword, module(method="forward"), module(get_kwargs={"as_list": True})):
        assert not only_calls_its_module(policy)


def test_an_unknown_option_of_tensordict_module_switches_the_shortcut_off(monkeypatch):
    policy = module()
    monkeypatch.setattr(TensorDictModule, "__init__", lambda self, module, in_keys, out_keys, *, clamp=True: None)
    assert not only_calls_its_module(policy)


def test_a_renamed_attribute_of_tensordict_module_switches_the_shortcut_off():
    policy = module()
    del vars(policy)["_kwargs"]
    assert not only_calls_its_module(policy)


@pytest.mark.parametrize(
    ("kind", "owner", "name"),
    [
        ("dist-sync", dist.ProcessGroupGloo, "_Options"),
        ("rpc-sync", dist.rpc.api, "_is_current_rpc_agent_set"),
        ("rpc-sync", dist.rpc, "TensorPipeAgent"),
    ],
    ids=["gloo", "rpc-state", "rpc-agent"],
)
def test_a_missing_part_of_torch_names_the_versions_that_work_before_anything_starts(kind, owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    with pytest.raises(ImportError, match=rf"torch {re.escape(torch.__version__)} lacks .*{name}.*'torch>=2\.6,<"):
        collector(kind, Count, frames=1)
    assert not workers_alive()


def test_a_missing_part_of_cloudpickle_names_the_versions_that_work():
    with pytest.raises(ImportError, match=f"cloudpickle {cloudpickle.__version__} lacks .*'cloudpickle>=3,<"):
        reduce_function_by_value(object(), module)


@pytest.mark.parametrize(
    "recipe", [(cloudpickle.cloudpickle._make_skeleton_class, (type, "Name")), None], ids=["shorter", "gone"]
)
def test_another_recipe_for_a_class_names_the_versions_that_work(recipe, monkeypatch):
    if recipe is None:
        monkeypatch.delattr(cloudpickle.cloudpickle, "_make_skeleton_class")
    with pytest.raises(ImportError, match="cloudpickle .* lacks .*'cloudpickle>=3,<"):
        as_new_class(recipe or (type, ()))


def test_a_tensordict_that_keeps_its_entries_elsewhere_names_the_versions_that_work():
    with pytest.raises(ImportError, match="tensordict .* lacks .*'tensordict>=0.14.3,<"):
        call_with_lazy_entries(print, object(), set(), print, set())


def test_the_versions_named_are_the_packages_requirements():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    requirements = setup["options"]["install_requires"] + setup["options.extras_require"]["envpool"]
    assert set(WORKING_VERSIONS.values()) <= set(requirements.split())
