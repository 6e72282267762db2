"""The manual's examples run, its reference is current, and its site builds."""

import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

import input_pipeline as ip
import train
from scripts.manual import examples
from scripts.reference import markdown, pages
from tests.autoencoders import write_autoencoder
from tests.boxes import painted_scenes, write_voc
from tests.forks import forked
from tests.helpers import ROOT
from tests.network import network_blocked
from tests.photos import write_captioned, write_classes, write_masks, write_photos
from tests.training import write_all_data, write_vit

GUIDES = sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/guides/*.md"))


def write_what_the_guides_name(folder):
    write_all_data(folder / "default")
    write_classes(folder / "photos")
    write_photos(folder / "new_photos", ["1.jpg", "2.jpg"], seed=50)
    write_masks(folder / "streets")
    write_captioned(folder / "captioned")
    write_voc(folder / "cells", painted_scenes(12))
    trees = [
        f"{site}/{split}/{tree}_{n}.jpg"
        for site in ("north", "south")
        for split in ("train", "test")
        for tree in ("ash", "oak")
        for n in range(2)
    ]
    write_photos(folder / "survey", trees)
    rows = [f"photos/{pet}/{n}.jpg,{pet},{n + 0.2},shelter\n" for pet in ("cat", "dog") for n in range(6)]
    (folder / "labels.csv").write_text("file,species,weight,owner\n" + "".join(rows))
    # A folder takes the place of the hub's repository of that name.
    write_vit(folder / "facebook/dinov2-small", patch=32)
    write_autoencoder(folder / "stabilityai/sd-vae-ft-mse", widths=(4, 4, 4, 4))


def shortened(arguments):
    """Adds flags that make a training command take two small steps. A probe takes none anyway."""
    if not any(each.startswith("--config=") for each in arguments):
        return arguments
    flags = ["--config.batch_size=8"]
    if "--config.pretrained=facebook/dinov2-small" not in arguments:
        flags.append("--config.num_steps=2")
    if "--config=configs/diffusion.py" in arguments:
        flags.append("--config.sampler.steps=2")
    return [*arguments, *flags]


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", *GUIDES, "docs/reference/extending.md"])
@pytest.mark.usefixtures("two_devices")
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    write_what_the_guides_name(tmp_path)
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType("__main__")
    assert examples(page)
    for example in examples(page):
        if example.file:
            Path(example.file).write_text(example.code)
        elif example.language == "python":
            with monkeypatch.context() as patch, network_blocked():
                patch.setitem(sys.modules, "__main__", script)
                exec(compile(example.code, page, "exec"), vars(script))
        else:
            for python, *arguments in example.commands():
                result = forked(*shortened(arguments), cwd=tmp_path)
                assert (python, result.returncode) == ("python", 0), result.stderr


@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_has_an_example_before_its_first_section(page):
    assert examples(page)[0].code in (ROOT / page).read_text().partition("\n## ")[0]


@pytest.mark.slow
def test_the_site_builds_without_a_warning_or_a_broken_link(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "warning" not in result.stderr.lower(), result.stderr
    assert 'href="tutorial.html"' in (tmp_path / "index.html").read_text(encoding="utf-8")


@pytest.mark.skipif(not shutil.which("git") or not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_the_code_names_only_pages_that_exist():
    command = ["git", "grep", "-ohE", r"docs/[a-z/-]+\.md", "--", ":!tests"]
    named = set(subprocess.check_output(command, cwd=ROOT, text=True).split())
    assert named and [page for page in named if not (ROOT / page).exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", pages.PAGES)
def test_a_reference_page_is_what_the_docstrings_give(name):
    written = (pages.FOLDER / name).read_text(encoding="utf-8")
    assert written == pages.render(name), "Run: python run.py scripts.reference"


def test_the_reference_names_all_that_is_public():
    text = "".join((pages.FOLDER / name).read_text(encoding="utf-8") for name in pages.PAGES)
    modules = (ip, ip.recipes, ip.orders, ip.support, train, train.tasks, train.models)
    assert [
        name for module in modules for name in module.__all__ if not re.search(rf"[`.]{name}\b", text)
    ] == []


def test_a_docstrings_sections_become_markdown():
    def crop(size, *rest, scale=(0.5, 1.0)):
        """Crops.

        Args:
            size: The side. Note: it
                may be large.
            scale: A range.

        Returns:
            A crop.

        Example:
            crop(3)
        """

    assert markdown.entry("ip.crop", crop).split("\n\n") == [
        "### `ip.crop`",
        "```python\nip.crop(size, *rest, scale=(0.5, 1.0))\n```",
        "Crops.",
        "**Arguments**",
        "- `size`: The side. Note: it\n    may be large.\n- `scale`: A range.",
        "**Returns:** A crop.",
        "**Example**",
        "```python\ncrop(3)\n```",
    ]
