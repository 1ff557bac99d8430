import argparse

import pytest
from submitit import SlurmExecutor

import distcollect as dc
from distcollect.launch.options import SUBMITIT_PARAMETERS
from distcollect.launch.parameters import merge


def parse(*pairs):
    parser = argparse.ArgumentParser()
    dc.add_slurm_argument(parser)
    return parser.parse_args([word for pair in pairs for word in ("--slurm", pair)]).slurm_kwargs


def test_every_parameter_of_submitit_is_known():
    assert SlurmExecutor._valid_parameters() - {"num_gpus"} == SUBMITIT_PARAMETERS


def test_flags_add_up():
    pairs = ["slurm_account=a", "timeout_min=9", "time=30", "mem_gb=2", "exclusive", "setup=a=1", "setup=b", "qos="]
    pairs += ["mail-type=END", "comment=x = 'y'", "additional_parameters=site-option=3", "additional_parameters=x11"]
    assert merge(parse(*pairs)) == {
        "account": "a",
        "comment": "x = 'y'",
        "exclusive": True,
        "mail_type": "END",
        "mem": "2048MB",
        "ntasks_per_node": 1,
        "setup": ["a=1", "b"],
        "signal_delay_s": 90,
        "site_option": "3",
        "time": 30,
        "x11": True,
    }
    assert parse() == {}


def test_a_wrong_key_lists_the_right_ones(capsys):
    with pytest.raises(SystemExit):
        parse("partiton=a")
    error = capsys.readouterr().err
    assert "Did you mean 'partition'" in error and all(name in error for name in SUBMITIT_PARAMETERS)
