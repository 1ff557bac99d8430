"""Apart from helpers.py, which workers import and which must not make them import pytest."""

import pytest


def quick_cases(cases, quick):
    """Parameters for all `cases`, of which those that are not `quick` run only under `full`."""
    assert set(quick) <= set(cases)
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=() if case in quick else pytest.mark.full)
        for case in cases
    ]
