import os
import re
import resource
import runpy
import signal
from unittest import mock

import pytest
import torch

import distcollect as dc
from tests.helpers import ROOT


@pytest.fixture(autouse=True)
def _undo_what_the_pages_set():
    handler = signal.getsignal(signal.SIGUSR1)
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        yield
    signal.signal(signal.SIGUSR1, handler)


PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
NEED_EXTRAS = {"agents.md"}


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.S)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=pytest.mark.full if page.name in NEED_EXTRAS else ())
        for page in PAGES
        if page.name != "api.md" and python_blocks(page)  # its blocks are signatures
    ],
)
def test_code_blocks_run(page):
    exec("\n".join(python_blocks(page)), {"__name__": "__main__"})


def test_links_within_the_project_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                assert anchor in [
                    title.lower().replace(" ", "-") for title in re.findall(r"#+ (.*)", target.read_text())
                ]


def test_the_reference_is_what_the_signatures_and_docstrings_say():
    reference = (ROOT / "docs/api.md").read_text()
    assert reference == runpy.run_path(ROOT / "docs/make_api.py")["render"](), "run `make docs`"
    assert [name for name in dc.__all__ if not re.search(rf"(?m)^### {name}$|`{name}`", reference)] == []


def test_the_manuals_save_keeps_the_last_checkpoint_when_the_disk_is_full():
    [recipe] = python_blocks(ROOT / "docs/reliability.md")
    exec(recipe, script := {"__name__": "__main__"})
    saved = script["model"].weight.detach().clone()
    script["model"].weight.data += 1
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises((OSError, RuntimeError)):
            script["save"]()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    exec(recipe, resumed := {"__name__": "__main__"})
    assert torch.equal(resumed["model"].weight, saved)
    assert "batch" not in resumed  # since the first run delivered them all
