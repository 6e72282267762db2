"""Path templates, such as "photos/{split}/{name}.jpg", which say where a data set's files lie.

A template is matched against a whole path below the data set's folder, in any letter case.

    {name}   a placeholder: some characters other than a slash. If it comes twice, both are equal.
    {a,b}    either of these texts
    * and ?  any characters, and any one character, other than a slash
    **/      any folders, or none. At the end, ** is everything below.
    \\*       the character itself
"""

import re
from collections.abc import Callable, Iterable

from input_pipeline.formats.listing import composed

FOLDERS = "_folders"  # the group that holds what the first **/ matched
BASE = "_base"  # the group that holds the leading folders, which are the same for all of a split's files

_TOKEN = re.compile(r"\\[\\{}*?]|\{[^{}]*\}|\*\*/|\*\*$|.", re.DOTALL)
_WILDCARDS = {"**": ".*", "*": "[^/]*", "?": "[^/]"}


class Template:
    """A compiled template.

    Attributes:
        text: As it was written.
        names: Its placeholders, and FOLDERS if it has a **/.
        match: Matches a path, which gives the placeholders' values by name.
        base: Its leading folders, up to the first that varies within a split.
        literal_length: How many of its characters are no wildcard. A longer template is more specific.
    """

    def __init__(self, text: str) -> None:
        self.text, self.names, self.literal_length = text, list[str](), 0
        tokens = _TOKEN.findall(composed(text).removeprefix("./"))
        fixed = next((n for n, token in enumerate(tokens) if _varies(token)), len(tokens))
        base = max((n + 1 for n in range(fixed) if tokens[n] == "/"), default=0)
        self.base = "".join(tokens[:base])
        parts = [self._translated(token) for token in tokens]
        pattern = f"(?P<{BASE}>{''.join(parts[:base])}){''.join(parts[base:])}"
        self.match: Callable[[str], re.Match[str] | None] = re.compile(pattern, re.I | re.DOTALL).fullmatch

    @property
    def takes_any_suffix(self) -> bool:
        return self.text.endswith(("*", "}"))

    def _translated(self, token: str) -> str:
        if token == "**/":
            return "(?:[^/]+/)*" if FOLDERS in self.names else self._group(FOLDERS, "(?:[^/]+/)*")
        if token in _WILDCARDS:
            return _WILDCARDS[token]
        if token.startswith("{") and "," in token:
            return f"(?:{'|'.join(map(re.escape, token[1:-1].split(',')))})"
        if token[0] in "{}":
            name = token[1:-1]
            if not (name.isidentifier() and name[0] != "_"):
                raise ValueError(
                    f"Cannot read {token!r} in the template {self.text!r}. Write a placeholder like "
                    "{name}, or a brace itself as \\{."
                )
            return f"(?P={name})" if name in self.names else self._group(name, "[^/]+")
        self.literal_length += 1
        return re.escape(token[-1])

    def _group(self, name: str, pattern: str) -> str:
        self.names.append(name)
        return f"(?P<{name}>{pattern})"


def _varies(token: str) -> bool:
    return token[0] in "*?" or (token[0] == "{" and "," not in token and token != "{split}")


def escaped(text: str) -> str:
    """Returns the template that matches only this text."""
    return re.sub(r"[\\{}*?]", r"\\\g<0>", text)


def any_of(texts: Iterable[str]) -> Callable[[str], bool]:
    """Returns a test of whether a path matches any of these templates."""
    texts = [composed(text).removeprefix("./").rstrip("/") for text in texts]
    exact = {text.casefold() for text in texts if escaped(text) == text}
    matches = [Template(text).match for text in texts if escaped(text) != text]
    return lambda path: (own := composed(path)).casefold() in exact or any(match(own) for match in matches)
