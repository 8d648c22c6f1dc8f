import os
import signal
import zlib
from types import SimpleNamespace

import pytest
import torch as th

from sb3_accelq.dqn.learners import cuda_graphs, selection
from sb3_accelq.replay import device_cache

# Test workers share the cores, and the choice of learner depends on the thread count.
os.environ["OMP_NUM_THREADS"] = "1"
th.set_num_threads(1)
# A shell starts a background job with SIGINT ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`subsample(n)` marks all but about one in n of a test's cases as slow, by a hash that mixes their parameters."""
    for item in items:
        if (marker := item.get_closest_marker("subsample")) and zlib.crc32(item.name.encode()) % 101 % marker.args[0]:
            item.add_marker(pytest.mark.slow)


def use_graph_learner(device, monkeypatch):
    """Without a GPU, everything but the capture itself runs on the CPU."""
    if device == "cpu":
        monkeypatch.setattr(
            cuda_graphs.CudaGraphFunction, "_capture", lambda self: SimpleNamespace(replay=self._run_eagerly)
        )
        monkeypatch.setattr(cuda_graphs.CudaGraphFunction, "_synchronize", lambda self: None)
        monkeypatch.setattr(device_cache, "get_free_bytes", lambda _: 2**30)
        monkeypatch.setattr(selection, "FusedLearner", selection.GraphLearner)
    monkeypatch.setattr(th.backends.cudnn, "allow_tf32", False)  # its rounding would hide small faults


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request, monkeypatch):
    use_graph_learner(request.param, monkeypatch)
    return request.param


@pytest.fixture(params=["fused", "torch", "graph", pytest.param("graph on a GPU", marks=NEEDS_GPU)])
def every_learner(request, monkeypatch):
    """Plain networks get each learner in turn. Returns the device to request."""
    device = "cuda" if "GPU" in request.param else "cpu"
    if request.param == "torch":
        monkeypatch.setattr(selection, "FusedLearner", selection.TorchLearner)
    elif request.param != "fused":
        use_graph_learner(device, monkeypatch)
    return device
