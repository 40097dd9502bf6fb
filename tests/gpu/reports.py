"""A pytest plugin that appends a line of JSON for each test, so that a killed run loses none."""

import json
import os
from pathlib import Path

import torch


def pytest_addoption(parser):
    parser.addoption("--reports", type=Path, help="the file to append to")


def pytest_configure(config):
    is_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(FaultWatcher() if is_worker else Writer(config.option.reports))


class Writer:
    def __init__(self, path):
        self.path, self.failed = path, set()

    def pytest_runtest_logreport(self, report):
        # Only a test's first failure has the reason. A second one just says that its worker ended.
        if (report.passed and report.when != "call") or report.nodeid in self.failed:
            return
        if report.failed:
            self.failed.add(report.nodeid)
        entry = {"test": report.nodeid, "outcome": report.outcome, "seconds": report.duration}
        if not report.passed:
            entry["reason"] = report.longreprtext[-2000:]
        with self.path.open("a") as file:
            print(json.dumps(entry | dict(report.user_properties)), file=file)


class FaultWatcher:
    """Ends a worker after a kernel's fault, so that xdist starts another.

    After such a fault, every CUDA call in the process would fail.
    """

    def pytest_runtest_logfinish(self):
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
