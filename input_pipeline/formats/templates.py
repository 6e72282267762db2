r"""A path template, such as `"photos/{split}/{name}.jpg"`, says where the files of a data set are.

A template is matched against the whole path below the data set's folder, in any letter case. The patterns in
`ignore=` and `splits=` use the same wildcards.

| Syntax | Matches |
|---|---|
| `{split}` | The name of the split |
| `{label}` | The name of the class |
| Any other `{name}` | Part of a file or folder name, which becomes a text field |
| `*` | Any characters except a slash |
| `?` | One character other than a slash |
| `**/` | Any number of folders, including none |
| `**` at the end | Everything below a folder |
| `{a,b}` | Either `a` or `b` |
| `\*`, `\?`, `\{`, `\}` | That character itself |

A placeholder that appears twice must match the same text both times. If one name has two placeholders, the
first matches as much as it can. A template that ends in `*` or `}` matches only images.

`load` raises a `DataError` if a text field before `{label}` could also end earlier, which would give another
class. For example, `{date}_{label}.jpg` could read `0501_roe_deer.jpg` as `roe_deer` or as `deer`. Write
`????_{label}.jpg` for the first, or `*_{label}.jpg` for the second.
"""

import functools
import re
from collections.abc import Callable, Iterable

from input_pipeline.formats.listing import composed

# Besides its placeholders, a match has these groups.
FOLDERS = "_folders"  # What the first **/ matched.
BASE = "_base"  # The leading folders, which are the same for all of a split's files.

_TOKEN = re.compile(r"\\[\\{}*?]|\{[^{}]*\}|\*\*/|\*\*$|.", re.DOTALL)
_WILDCARDS = {"**": ".*", "*": "[^/]*", "?": "[^/]"}


class Template:
    """A compiled template.

    Attributes:
        text: The template as it was written.
        names: Its placeholders, and FOLDERS if it has a **/.
        match: Matches a whole path. The match has a named group for each placeholder.
        base: Its leading folders, up to the first that varies within a split.
        literal_length: How many of its characters are not wildcards. More makes it more specific.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.names: list[str] = []
        self.literal_length = 0
        tokens = _TOKEN.findall(composed(text).removeprefix("./"))
        first_varying = next((n for n, token in enumerate(tokens) if _varies(token)), len(tokens))
        base_end = max((n + 1 for n in range(first_varying) if tokens[n] == "/"), default=0)
        self.base = "".join(tokens[:base_end])
        parts = [self._to_regex(token) for token in tokens]
        pattern = f"(?P<{BASE}>{''.join(parts[:base_end])}){''.join(parts[base_end:])}"
        self.match: Callable[[str], re.Match[str] | None] = re.compile(pattern, re.I | re.DOTALL).fullmatch

    @property
    def takes_any_suffix(self) -> bool:
        return self.text.endswith(("*", "}"))

    def _to_regex(self, token: str) -> str:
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
    """Returns whether a token can match different texts for the files of one split."""
    return token[0] in "*?" or (token[0] == "{" and "," not in token and token != "{split}")


def other_label(found: re.Match[str]) -> str | None:
    """Returns a path's label when the text fields before {label} are shortest, if that differs."""
    lazy = _lazy_before_label(found.re)
    other = lazy.fullmatch(found.string) if lazy else None
    return other["label"] if other and other["label"] != found["label"] else None


@functools.lru_cache
def _lazy_before_label(pattern: re.Pattern[str]) -> re.Pattern[str] | None:
    """Returns a template's pattern with lazy text fields before {label}, or None if it has no such fields."""
    before, label, after = pattern.pattern.partition("(?P<label>")
    lazy, count = re.subn(r"<(?!split>)\w+>\[\^/\]\+", r"\g<0>?", before)
    return re.compile(lazy + label + after, pattern.flags) if label and count else None


def escaped(text: str) -> str:
    """Returns the template that matches only this text."""
    return re.sub(r"[\\{}*?]", r"\\\g<0>", text)


def any_of(texts: Iterable[str]) -> Callable[[str], bool]:
    """Returns a test of whether a path matches any of these templates."""
    texts = [composed(text).removeprefix("./").rstrip("/") for text in texts]
    exact = {text.casefold() for text in texts if escaped(text) == text}
    matchers = [Template(text).match for text in texts if escaped(text) != text]

    def matches_any(path: str) -> bool:
        path = composed(path)
        return path.casefold() in exact or any(match(path) for match in matchers)

    return matches_any
