"""Writes the generated pages of docs/reference/: python run.py scripts.reference"""

from scripts.reference.pages import FOLDER, PAGES, render

if __name__ == "__main__":
    for name in PAGES:
        (FOLDER / name).write_text(render(name), encoding="utf-8")
