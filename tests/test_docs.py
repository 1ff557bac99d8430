import re
import resource
import runpy

import pytest
import torch

import distcollect as dc
from tests.fakes import Const, Count
from tests.helpers import ROOT, collector

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/getting-started.md",
        "docs/environments.md",
        "docs/episodes.md",
        "docs/normalisation.md",
        pytest.param("docs/agents.md", marks=pytest.mark.full),
    ],
)
def test_code_blocks_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert blocks
    exec("\n".join(blocks), {"__name__": "__main__"})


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
    [recipe, _] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reliability.md").read_text(), re.S)
    with collector("in-process", Count, model := Const(1.0), frames=1) as running:
        running.requeue_on_signal = lambda save: None
        exec(recipe, script := {"collector": running, "model": model, "path": "checkpoint.pt", "torch": torch})
        script["save"]()
        model.weight.data += 1
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            with pytest.raises((OSError, RuntimeError)):
                script["save"]()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert torch.load("checkpoint.pt")["model"]["weight"] == 1
