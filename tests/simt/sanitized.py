"""This pytest plugin puts the sanitized build in the place of the installed library."""

from tests.simt.build import built
from trtrnn.native import table

table.library_path = lambda _: built("libsanitized.so")


def pytest_configure():
    # The ops read their table when they are imported, so library_path must be replaced first.
    from tests.simt.emulator import Emulator

    Emulator.DEFAULT_BUILD = "sanitized"


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"The core was {table.core().library}")
