"""The manual's Python examples run, and its links and names are real."""

import re
import sys
import types

import pytest

import input_pipeline as ip
from scripts import config_reference
from tests.boxes import painted_scenes, write_voc
from tests.helpers import ROOT
from tests.photos import write_classes, write_masks
from tests.training import write_all_data

PAGES = {
    page.name: page for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}


def examples(name):
    return re.findall(r"^```python\n(.*?)^```", PAGES[name].read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("name", list(filter(examples, PAGES)))
@pytest.mark.usefixtures("no_network")
def test_a_pages_examples_run_in_order(name, tmp_path, monkeypatch):
    write_all_data(tmp_path / "default")
    write_classes(tmp_path / "photos")
    write_masks(tmp_path / "streets")
    write_voc(tmp_path / "cells", painted_scenes(12))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", script := types.ModuleType("__main__"))
    names = vars(script)
    for example in examples(name):
        exec(compile(example, name, "exec"), names)
    assert len([name for name in names if not name.startswith("_")]) > 1


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / path if path else PAGES[name]
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert target.exists() and anchor in [
            re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings
        ]


def test_the_config_page_is_what_the_declarations_give():
    assert PAGES["config.md"].read_text() == config_reference.page(), (
        "Run: python run.py scripts.config_reference"
    )


def test_the_api_page_names_all_that_is_public():
    text = PAGES["api.md"].read_text()
    assert [
        name
        for name in (*ip.__all__, *ip.recipes.__all__, *ip.orders.__all__, *ip.support.__all__)
        if not re.search(rf"[`.]{name}\b", text)
    ] == []
