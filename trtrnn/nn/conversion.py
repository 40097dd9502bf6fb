"""Model conversion, as the other packages import it.

Most is defined in `_convert`, which keeps its private name because pickles store it.
"""

from trtrnn.nn._convert import conversions, convert
from trtrnn.nn.copying import copy_of
from trtrnn.nn.loop_conversion import loops_of
from trtrnn.nn.restoring import left_unchanged

__all__ = ["conversions", "convert", "copy_of", "left_unchanged", "loops_of"]
