import os
import runpy
from importlib.util import find_spec

import browsing
import pytest

import ffd_lab as ffd

if os.environ.get("PYTEST_XDIST_WORKER"):  # workers share the cores, so idle threads must not spin
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from support import ROOT, Backend

KERNELS = ["cpu", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)]


def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        uses = {*item.fixturenames, parameters.get("kernel"), parameters.get("backend")}
        if uses & {"real_model", "browser", "cluster", "interpreter", "gpu"}:
            item.add_marker("slow")
        if not item.get_closest_marker("slow"):
            item.add_marker("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA GPU")


def _backend(where, monkeypatch):
    if where in ("interpreter", "gpu") and not find_spec("triton"):
        pytest.skip("needs Triton")
    if where == "interpreter":  # also on a machine that has a GPU
        from ffd_lab.kernels.gpu import device, store

        monkeypatch.setattr(store, "device_for", lambda _: device.Interpreter())
    if where in ("interpreter", "gpu"):
        from ffd_lab.kernels.gpu.store import TritonStore

        # Whatever a kernel reads without having written it must show.
        empty = TritonStore._empty

        def poisoned(self, *arguments):
            x = empty(self, *arguments)
            return (
                x if x.numel() > 1 << 26 else x.fill_(float("nan") if x.is_floating_point() else 85)
            )

        monkeypatch.setattr(TritonStore, "_empty", poisoned)
    return Backend(where)


@pytest.fixture(params=KERNELS)
def kernel(request, monkeypatch):
    return _backend(request.param, monkeypatch)


@pytest.fixture(params=["reference", *KERNELS])
def backend(request, monkeypatch):
    return _backend(request.param, monkeypatch)


@pytest.fixture(scope="session")
def example():
    return ffd.traces.example()


@pytest.fixture(scope="session")
def real_model():
    pytest.importorskip("transformers")
    from ffd_lab.hf import models

    try:
        return models.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    except ValueError as error:
        pytest.skip(str(error))


@pytest.fixture
def user_rules(monkeypatch):
    """A user's rules by name, registered for this test alone."""
    from ffd_lab.methods import registry

    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    return runpy.run_path(str(ROOT / "tests/user_rules.py"), run_name="notebook")


@pytest.fixture
def mean_key(user_rules):
    return user_rules["MeanKey"]


@pytest.fixture
def cluster():
    """A client of two worker processes."""
    distributed = pytest.importorskip("distributed")
    options = {"threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with (
        distributed.LocalCluster(
            n_workers=2, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **options
        ) as local,
        distributed.Client(local) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("playwright")
    if not browsing.CHROMIUM:
        pytest.skip("needs Chromium on the PATH")
    with browsing.chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    """One whose scripts, where they are the package's, may not fail."""
    opened, errors = browser.new_page(viewport=browsing.LAPTOP), []
    opened.on("pageerror", lambda error: errors.append(error.stack or ""))
    yield opened
    opened.close()
    assert not [stack for stack in errors if "blob:" in stack or "file:" in stack]
