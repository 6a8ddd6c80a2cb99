"""Which tests run by default, and which share a worker. docs/development.md describes both."""

import gc
import inspect
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.paths import ROOT
from tests.support.real_engine import (  # noqa: F401
    ENGINES,
    lora_engine,
    omni_engine,
    rust_engine,
    smolvlm_engine,
    stock_engine,
    two_server_engine,
    vl_engine,
)

# A test gets the marker `extra` if it is in one of these folders, or uses one of these fixtures or helpers.
EXTRA_FOLDERS = ("tests/chaos", "tests/deploy", "tests/trainers")
EXTRA_FIXTURES = {"page", "rust_engine", "smolvlm_engine", "weights_restored"}  # the last is for a training run
EXTRA_FIXTURES |= {"lora_engine", "stock_engine", "two_server_engine"}
EXTRA_HELPERS = {"small_disk"}

MAX_WORKERS = 4  # each imports every test module, and may hold engines of over 2 GB

# The same examples on every run, and no verdict that depends on how busy the machine is.
settings.register_profile(
    "turnbridge", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("turnbridge")

os.environ.update(DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1", VLLM_NO_USAGE_STATS="1")
os.environ.update(AWS_EC2_METADATA_DISABLED="true", HF_UPDATE_DOWNLOAD_COUNTS="0")

# Workers share the cores, so the torch that each one starts gets only its part of them.
NUM_CORES = len(os.sched_getaffinity(0))
if num_workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    os.environ.setdefault("OMP_NUM_THREADS", str(min(max(NUM_CORES // int(num_workers), 1), 8)))

_num_left_out = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked `extra`")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The SDKs that the tests import make a heap that lasts the whole run. Keep the garbage collector out of it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def _names_paths(config):
    return config.args_source == config.ArgsSource.ARGS


def _fixtures_of(item):
    """A contract test asks for its engine only as it runs, so its parameter names the engine in a marker."""
    return {*item.fixturenames, *(name for marker in item.iter_markers("engine") for name in marker.args)}


def _engines_of(item):
    return sorted(ENGINES.keys() & _fixtures_of(item))


def _needs_more(item):
    return (
        any(item.path.is_relative_to(ROOT / folder) for folder in EXTRA_FOLDERS)
        or not EXTRA_FIXTURES.isdisjoint(_fixtures_of(item))
        or not EXTRA_HELPERS.isdisjoint(inspect.unwrap(item.function).__code__.co_names)
    )


def _leave_out_extras(config, items):
    left_out = [item for item in items if item.get_closest_marker("extra")]
    items[:] = [item for item in items if not item.get_closest_marker("extra")]
    config.hook.pytest_deselected(items=left_out)
    config.stash[_num_left_out] = len(left_out)
    if hasattr(config, "workeroutput"):
        config.workeroutput["num_left_out"] = len(left_out)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if engines := _engines_of(item):
            item.add_marker(pytest.mark.engine)
            item.add_marker(pytest.mark.xdist_group(engines[0]))
        if _needs_more(item):
            item.add_marker(pytest.mark.extra)
    yield  # to -k and -m
    if not (config.getoption("all") or _names_paths(config) or "extra" in config.getoption("markexpr")):
        _leave_out_extras(config, items)
    if hasattr(config, "workerinput"):
        # The longest jobs go first, so that no worker is left with one at the end.
        items.sort(key=lambda item: not item.get_closest_marker("engine"))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """One file is one worker's job, so it runs in pytest's own process."""
    first, *others = {argument.partition("::")[0] for argument in config.args}
    if first.endswith(".py") and not others:
        return 0
    return min(NUM_CORES, MAX_WORKERS)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadGroupScheduling

    class ByEngineThenFile(LoadGroupScheduling):
        """Each engine starts once, and a file's other tests keep their order and share what they have loaded."""

        def _split_scope(self, nodeid):
            return super()._split_scope(nodeid).partition("::")[0]

    return ByEngineThenFile(config, log) if config.getoption("dist") == "loadgroup" else None


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Only the workers collect tests, and each of them collects all."""
    if count := getattr(node, "workeroutput", {}).get("num_left_out"):
        node.config.stash[_num_left_out] = count


def pytest_terminal_summary(terminalreporter, config):
    if count := config.stash.get(_num_left_out, 0):
        terminalreporter.write_line(f"Left out {count} tests that need more. To run them too: scripts/test --all")
