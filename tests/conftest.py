def pytest_configure(config):
    """The process that only hands tests to the workers starts them sooner without PyTorch."""
    if hasattr(config, "workerinput") or not config.getoption("numprocesses", None):
        for module in ("tests.shortcuts", "tests.fixtures"):
            config.pluginmanager.import_plugin(module)
