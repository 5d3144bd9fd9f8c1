import os

import pytest

os.environ["TENSORKILN_CACHE_MB"] = "0"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """CI installs every tool, so there a test may skip only with a reason that starts with "no hardware"."""
    report = yield
    is_skip = report.skipped and not hasattr(report, "wasxfail")
    if is_skip and os.environ.get("TENSORKILN_FORBID_SKIPS") and "Skipped: no hardware" not in report.longrepr[2]:
        report.outcome, report.longrepr = "failed", f"skipped where every tool should be present: {report.longrepr[2]}"
    return report
