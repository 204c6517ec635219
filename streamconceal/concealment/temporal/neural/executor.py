"""Runs the motion network for one job at a time, asynchronously, on a CUDA stream of its own."""

import threading
from collections import OrderedDict
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from streamconceal.concealment.temporal.neural.network import MotionNetwork, NetworkInput
from streamconceal.concealment.temporal.neural.rendering import WorkingPicture, render_working_picture

_MAX_GRAPH_COUNT = 8
# CUDA permits one capture at a time in a process.
_CAPTURE_LOCK = threading.Lock()


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: NetworkInput
    output: WorkingPicture


class NetworkExecutor:
    """The network's kernels are too small to fill a GPU, so several executors overlap their jobs.

    Unlike a stacked batch, that cannot make a result depend on the other jobs, and it allows mixed sizes.
    """

    def __init__(self, network: MotionNetwork, device: torch.device) -> None:
        self._network = network
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._graphs: OrderedDict[tuple[object, ...], _CapturedGraph] = OrderedDict()

    def select_stream(self) -> AbstractContextManager[object]:
        """Return a context whose operations run on this executor's stream, after those already queued."""
        if self._stream is None:
            return nullcontext()
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        return torch.cuda.stream(self._stream)

    def wait_for_stream(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def run_network(self, inputs: NetworkInput) -> WorkingPicture:
        """Queue the network, inside `select_stream`. The next call may overwrite the result."""
        if self._stream is None:
            return self._compute_picture(inputs)
        key = tuple(None if values is None else values.shape for values in inputs)
        captured = self._graphs.pop(key, None) or self._capture_graph(inputs)
        self._graphs[key] = captured
        if len(self._graphs) > _MAX_GRAPH_COUNT:
            self._graphs.popitem(last=False)
        for static_values, values in zip(captured.inputs, inputs, strict=True):
            if static_values is not None and values is not None:
                static_values.copy_(values)
        captured.graph.replay()
        return captured.output

    def _compute_picture(self, inputs: NetworkInput) -> WorkingPicture:
        return render_working_picture(inputs, self._network(inputs))

    def _capture_graph(self, inputs: NetworkInput) -> _CapturedGraph:
        static_inputs = NetworkInput._make(None if values is None else values.clone() for values in inputs)
        # The first run initializes cuDNN and cuBLAS for this stream, which a capture does not permit.
        self._compute_picture(static_inputs)
        graph = torch.cuda.CUDAGraph()
        with _CAPTURE_LOCK, torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            output = self._compute_picture(static_inputs)
        return _CapturedGraph(graph, static_inputs, output)
