"""Reading what people type on a command line."""

import re


def parse_shape(text: str) -> tuple[int, ...]:
    """35x8x128, 35,8,128, [35, 8, 128] or (35, 8, 128). Empty brackets are a scalar."""
    inner = text.strip()
    if inner[:1] + inner[-1:] in ("[]", "()"):
        inner = inner[1:-1].strip().removesuffix(",")
        if not inner:
            return ()
    sizes = re.split(r"\s*[xX\N{MULTIPLICATION SIGN},]\s*", inner.strip())
    if not all(size.isascii() and size.isdigit() for size in sizes):
        raise ValueError(f"a shape must be written as 35x8x128 or 35,8,128, got {text!r}")
    return tuple(map(int, sizes))
