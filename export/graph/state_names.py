"""What the names of a model's inputs and outputs say about its states."""

import re

# `trtrnn triton` puts this and a number before the name of a state that it must rename.
ALIAS_PREFIX = "trtrnn"

# The parts in which a state's input and output names differ: h and next_h, h_in and h_out, c0 and
# cn, state and stateN, past_key and present_key.
_WORDS = "next|new|prev|old|in|out|updated|init|initial|final"
_AFFIXES = re.compile(
    rf"^({_WORDS})[_.]|[_.]({_WORDS})$|(?<=^[hc])_?[0n]$|(?<=state)n$"
    r"|^(past|present)(_key_values)?"
)
_RECURRENT = re.compile(r"^[hc]x?(_?\d+)*$|state|hidden|cell|memory", re.IGNORECASE)
_CACHE = re.compile(r"cache|buffer|history|carry|(^|[_.])(past|prev|mem)([_.\d]|$)", re.IGNORECASE)


def without_alias(name: str) -> str:
    """Return an input's original name. An engine built from a repository's file has aliases."""
    return re.sub(rf"^{ALIAS_PREFIX}\d+_", "", name)


def stem(name: str) -> str:
    """Return the part of a name that a state's input and output usually share."""
    return _AFFIXES.sub("", without_alias(name).lower())


def names_a_recurrent_state(name: str) -> bool:
    return _RECURRENT.search(without_alias(name)) is not None


def names_a_cache(name: str) -> bool:
    return _CACHE.search(without_alias(name)) is not None


def names_a_state(name: str) -> bool:
    return names_a_recurrent_state(name) or names_a_cache(name) or stem(name) in ("h", "c")
