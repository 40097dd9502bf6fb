"""A pytest plugin that appends a line of JSON for each test, so that a killed run loses none."""

import json
from pathlib import Path


def pytest_addoption(parser):
    parser.addoption(
        "--reports",
    )


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Writer(Path(config.option.reports)))


class Writer:
    def __init__(self, path):
        self.path = path

    def pytest_runtest_logreport(self, report):
        if report.passed and report.when != "call":
            return
        entry = {"test": report.nodeid, "outcome": report.outcome, "seconds": report.duration}
        if not report.passed:
            entry["reason"] = report.longreprtext[-2000:]
        with self.path.open("a") as file:
            print(json.dumps(entry | dict(report.user_properties)), file=file)
