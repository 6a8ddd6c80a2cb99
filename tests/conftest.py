import pytest
from hypothesis import HealthCheck, settings

from tests.support.real_engine import ENGINES, omni_engine, rust_engine, smolvlm_engine, vl_engine  # noqa: F401

# The same examples on every run, and no verdict that depends on how busy the machine is.
settings.register_profile(
    "turnbridge", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("turnbridge")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if ENGINES.keys() & item.fixturenames:
            item.add_marker(pytest.mark.engine)
