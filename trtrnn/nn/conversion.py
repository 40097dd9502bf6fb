"""Model conversion, as the other packages import it.

It is defined in `_convert`, which keeps its private name because pickles store it.
"""

from trtrnn.nn._convert import conversions, convert, copy_of

__all__ = ["conversions", "convert", "copy_of"]
