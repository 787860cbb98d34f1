"""A pytest plugin that prints each failure at once, as a run in the test host may be cut short."""


def pytest_runtest_logreport(report):
    if report.failed:
        print(f"\n{report.longreprtext}\n{report.capstdout}{report.capstderr}", flush=True)
