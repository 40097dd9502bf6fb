"""Making names safe to print and to paste. They come from files, and may hold any character."""

import re
import shlex

# A terminal obeys control characters and those that reorder text, and surrogates cannot be encoded.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, keep: str = "") -> str:
    """Return the text with each control character, except those in `keep`, as Python escapes it."""
    return _UNPRINTABLE.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], text)


def shell_word(text: str) -> str:
    """Quote the text as one printable argument for the shell."""
    if not _UNPRINTABLE.search(text):
        return shlex.quote(text)
    encoded = text.encode(errors="surrogateescape")
    escaped = (chr(n) if 32 <= n < 127 and chr(n) not in "\\'" else f"\\x{n:02x}" for n in encoded)
    return f"$'{''.join(escaped)}'"
