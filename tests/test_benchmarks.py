"""The benchmarks run outside the gate, and use the package's private names. This keeps them from rotting unseen."""

import pytest

from tests.helpers import ROOT, python


@pytest.mark.full
def test_every_benchmark_can_be_imported():
    names = sorted(f"benchmarks.{path.stem}" for path in (ROOT / "benchmarks").glob("[a-z]*.py"))
    assert len(names) > 10 and python("-c", f"import {', '.join(names)}; print('imported')").stdout.endswith(
        "imported\n"
    )
