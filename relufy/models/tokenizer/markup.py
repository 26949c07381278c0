"""Regular expressions for the tags that chat templates use."""

import re
from collections.abc import Iterable
from itertools import groupby

from relufy.counts import common_prefix

# Whitespace between the parts of a reply is bounded, so that a model cannot emit it forever.
SPACE = r"[ \t\r\n]{0,128}"
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_ATOM = re.compile(rf"{TAG.pattern}|\w+|\S")


def flexible_pattern(markup: str) -> str:
    """Return a regex that matches `markup` with flexible whitespace. It is valid in both Python and llguidance."""
    return SPACE.join(map(escaped, _ATOM.findall(markup)))


def escaped(text: str) -> str:
    """Like `re.escape`, but also valid in llguidance."""
    return re.sub(r"[\\/.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a regex that matches the longest of `tokens`. It is a trie, so many tokens do not slow the search."""
    return re.compile(_trie(sorted(set(tokens) - {""})) or "(?!)")


def _trie(words: list[str]) -> str:
    branches = []
    for _, group in groupby(filter(None, words), key=lambda word: word[0]):
        alike = list(group)
        shared = alike[0][: common_prefix(alike[0], alike[-1])]
        branches.append(re.escape(shared) + _trie([word[len(shared) :] for word in alike]))
    return f"(?:{'|'.join(branches)}){'?' * ('' in words)}" if branches else ""
