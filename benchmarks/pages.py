"""Writes a benchmark's figures into a Markdown page."""

import re
from pathlib import Path


def write_block(page: Path, benchmark: str, content: str) -> None:
    """Replaces what an earlier run of `benchmark` wrote there, and keeps the rest."""
    begin, end = f"<!-- written by benchmarks.{benchmark} -->", "<!-- end -->"
    text = page.read_text() if page.exists() else ""
    text = text if begin in text else f"{text}{begin}{end}\n"
    if end not in text.partition(begin)[2]:
        raise ValueError(f"{page} has {begin} with no {end} after it. Put that back.")
    page.write_text(re.sub(f"{begin}.*?{end}", lambda _: f"{begin}\n{content}{end}", text, flags=re.DOTALL))
