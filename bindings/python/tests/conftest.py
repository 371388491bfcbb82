import os

import pytest

# A child cannot use the thread pools of the process that it was forked from.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

pytest.register_assert_rewrite("ranks")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also compile with Inductor, and run the examples")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")
