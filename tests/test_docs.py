import re
import runpy

import pytest

import distcollect as dc
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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
