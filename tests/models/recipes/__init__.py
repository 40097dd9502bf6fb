"""The recipes, by field. Each imports its package only when it is called."""

from tests.models.recipes import ocr, reinforcement, speech, text, time_series

__all__ = ["ocr", "reinforcement", "speech", "text", "time_series"]
