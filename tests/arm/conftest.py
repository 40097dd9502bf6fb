def pytest_ignore_collect(config):
    """Leave this folder to `make check-arm`. Skipping its many tests would only take time."""
    return config.option.markexpr != "arm" or None
