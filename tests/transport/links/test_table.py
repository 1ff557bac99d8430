import pytest

from distcollect.transport.links.base import Link
from distcollect.transport.links.table import BACKENDS, LINKS
from tests.helpers import python


def test_each_row_names_a_link_for_both_ends():
    assert BACKENDS == ("gloo", "nccl")
    for kind in LINKS.values():
        assert issubclass(kind.end(is_supervisor=True), Link) and issubclass(kind.end(is_supervisor=False), Link)


@pytest.mark.full
def test_importing_distcollect_imports_no_link_and_nothing_of_rpc():
    # `import torch` itself imports torch.distributed.rpc, so that is made unimportable only afterwards.
    code = """import sys, tensordict.nn, torch
sys.modules["torch.distributed.rpc"] = None
del torch.distributed.rpc
import distcollect
print(*(name.rpartition(".")[2] for name in sys.modules if name.startswith("distcollect.transport.links.")))"""
    imported = python("-c", code).stdout.split()
    assert "table" in imported and not {kind.module for kind in LINKS.values()} & set(imported)
