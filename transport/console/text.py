"""Text for the page. It spells out what could hide or reorder, and leaves real writing alone."""

import re

from ledger.text import visible

# Japanese and French need these spaces, and the page marks them where they could pass for the
# space between two words of a command. Persian and emoji need the joiners.
_PART_OF_WRITING = re.compile(
    r"([\xa0\u2000-\u2009\u202f\u205f\u3000]|(?<=[^\x00-\x7f])[\u200c\u200d](?=[^\x00-\x7f]))"
)


def readable(text: str, *, keep: str = "") -> str:
    """For one line, unless `keep` has a newline."""
    if text.isprintable():
        return text
    parts = _PART_OF_WRITING.split(text)
    parts[::2] = [visible(part, keep=keep) for part in parts[::2]]
    return "".join(parts)


def plain(text: str) -> str:
    """Keeps newlines and tabs."""
    return "\n".join([readable(line, keep="\t") for line in text.split("\n")])
