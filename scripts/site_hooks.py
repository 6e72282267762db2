"""Adds the files outside docs/ that the manual links to, such as the README, to the MkDocs site.

The pages' links are written for the repository, so that they work as plain files. On the site, docs/ is the
root, so the links that enter or leave that folder are rewritten.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_ROOT = Path(__file__).resolve().parents[1]
_OUTSIDE_DOCS = ("README.md", "CHANGELOG.md", "examples/*.*", "scripts/tpu_pod.sh")
_RELATIVE_LINK = re.compile(r"(?<=\]\()[\w./-]+\.\w+(?=[#)])")


def on_files(files: Files, config: MkDocsConfig) -> None:
    for pattern in _OUTSIDE_DOCS:
        for path in _ROOT.glob(pattern):
            files.append(File.generated(config, path.relative_to(_ROOT).as_posix(), abs_src_path=str(path)))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    folder_on_site = posixpath.dirname(page.file.src_uri) or "."
    folder_in_repository = Path(str(page.file.abs_src_path)).resolve().parent.relative_to(_ROOT).as_posix()

    def rewrite(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(folder_in_repository, link[0]))
        return posixpath.relpath(target.removeprefix("docs/"), folder_on_site)

    return _RELATIVE_LINK.sub(rewrite, markdown)
