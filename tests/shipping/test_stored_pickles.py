"""The pickles in a released checkpoint name our functions and classes by modules that have since moved."""

import pickle

import pytest

import distcollect as dc
from distcollect.compat import modules
from distcollect.data import foreign_specs
from distcollect.loop import actions, tape
from distcollect.shipping import module_pickling, pickling


def by_name(module, name):
    return f"c{module}\n{name}\n.".encode()


@pytest.mark.parametrize(
    ("released_module", "thing"),
    [
        ("util.pickling", pickling._define_in_main),
        ("util.pickling", pickling._global_generator),
        ("util.module_pickling", module_pickling._compile),
        ("util.module_pickling", module_pickling._load_script),
        ("util.compat", modules.empty_parametrized_module),
        ("envs.foreign_specs", foreign_specs._ForeignSpec),
        ("envs.tape", tape.Tape),
        ("envs.actions", actions.ActionDecoder),
        ("worker.random_actions", dc.RandomPolicy),
        ("learner.normalisers", dc.RunningNorm),
    ],
)
def test_what_format_2_names_is_found(released_module, thing):
    assert pickling.load_stored(by_name(f"distcollect.{released_module}", thing.__name__)) is thing


def test_a_model_that_was_saved_whole_finds_its_normaliser():
    """`torch.save(model)` goes through plain pickle, so these two cannot move."""
    for cls in (dc.RunningNorm, dc.RewardScaler):
        assert pickle.loads(by_name("distcollect.learner.normalisers", cls.__name__)) is cls


@pytest.mark.parametrize("module", ["distcollect.util.gone", "another.util.pickling"])
def test_nothing_is_guessed(module):
    name = "_define_in_main" if module.startswith("another") else "Form"  # two modules have a `Form`
    with pytest.raises(ModuleNotFoundError):
        pickling.load_stored(by_name(module, name))
