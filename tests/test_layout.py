"""The rules of the layout that import-linter, which sees only modules, cannot check."""

import ast
import importlib

import pytest

from tests.helpers import ROOT

ALIASES = {"ip": "input_pipeline", "support": "input_pipeline.support", "models": "train.models"}
ALIASES["ip.recipes"] = "input_pipeline.recipes"
OURS = ("input_pipeline", "models", "configs", "train")


def nodes(*folders):
    for file in (file for folder in folders for file in sorted((ROOT / folder).rglob("*.py"))):
        yield from ((file.relative_to(ROOT), node) for node in ast.walk(ast.parse(file.read_text())))


def test_train_uses_only_public_names():
    used = set()
    for _, node in nodes("train"):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("input_pipeline", "train.models")):
            used |= {(node.module, each.name) for each in node.names}
        elif (
            isinstance(node, ast.Attribute) and ast.unparse(node.value) in ALIASES and node.attr != "__name__"
        ):
            used.add((ALIASES[ast.unparse(node.value)], node.attr))
    assert [each for each in used if each[1] not in importlib.import_module(each[0]).__all__] == []
    offered = set(importlib.import_module("input_pipeline.support").__all__)
    assert {name for module, name in used if module.endswith("support")} == offered


@pytest.mark.slow
def test_no_package_imports_anothers_private_name():
    """Ruff's SLF001 sees to attributes."""
    trespasses = [
        f"{file}: {ast.unparse(node)}"
        for file, node in nodes(*OURS, "benchmarks", "scripts")
        if isinstance(node, ast.ImportFrom) and not node.level and node.module.split(".")[0] in OURS
        if any(
            part.startswith("_") for part in (*node.module.split("."), *(each.name for each in node.names))
        )
        if not f"{node.module}.".replace("train.configs", "configs").startswith(
            ".".join(file.parts[:-1]) + "."
        )
    ]
    assert trespasses == []
