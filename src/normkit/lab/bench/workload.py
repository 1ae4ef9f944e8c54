"""One layer on one input, and each rival's call on it."""

import contextlib
import importlib.util
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normkit.lab.bench.cases import Function, case_named
from normkit.lab.bench.timing import Setup

Call = Callable[[], Any]

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Unavailable(Exception):
    """A rival cannot run here. The message is a note for the user."""


class Workload:
    """Every rival gets the same layer, inputs and gradients."""

    def __init__(self, setup: Setup, device: torch.device) -> None:
        self._case, self._backward = case_named(setup.layer), setup.backward
        x = torch.randn(setup.shape, device=device, dtype=getattr(torch, setup.dtype))
        if setup.channels_last:
            x = x.contiguous(memory_format=_CHANNELS_LAST[x.dim()])
        self._layer, self._inputs = self._case.build(x), [x, *self._case.more(x)]
        self._values = [value for value in self._inputs if value.is_floating_point()]
        with torch.no_grad():
            outputs = _tensors(self._case.call(self._layer, *self._inputs))
        self._gradients = [torch.randn_like(output) for output in outputs if setup.backward]
        for value in self._values:
            value.requires_grad_(setup.backward)

    def normkit(self) -> Call:
        return self._step(self._case.call)

    def eager(self) -> Call:
        return self._step(self._case.eager)

    def compile(self) -> Call:
        torch.compiler.reset()  # or torch would stop compiling after a few shapes
        call = self._step(torch.compile(self._case.eager, dynamic=False))
        with _noting("torch.compile"):
            call()
        return call

    def copy(self) -> Call:
        """Copy each input and gradient into memory that is reused."""
        pairs = [(x.detach().clone(), x.detach()) for x in (*self._values, *self._gradients)]
        return lambda: [target.copy_(source) for target, source in pairs]

    def onnx(self) -> Call:
        x = self._inputs[0]
        if self._backward or x.dtype != torch.float32 or not (x.is_cpu and x.is_contiguous()):
            raise Unavailable("ONNX Runtime is timed forward only, on contiguous float32 on a CPU.")
        if not all(map(importlib.util.find_spec, ("onnxruntime", "onnxscript"))):
            raise Unavailable("To time ONNX Runtime too: pip install onnxruntime onnxscript")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        # Its idle threads would otherwise spin through the next rival's turn.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        module = _Applied(self._case.eager, self._layer)
        with _noting("ONNX Runtime"), _silence():
            # From this opset on, RMSNorm is one operation.
            program = torch.onnx.export(module, tuple(self._inputs), opset_version=23)
            assert program is not None
            session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
        pairs = zip(session.get_inputs(), self._inputs, strict=True)
        feed = {argument.name: value.numpy() for argument, value in pairs}
        return lambda: session.run(None, feed)

    def _step(self, function: Function) -> Call:
        layer, inputs, gradients = self._layer, self._inputs, self._gradients
        if not self._backward:
            return lambda: function(layer, *inputs)
        leaves = [*self._values, *(p for p in layer.parameters() if p.requires_grad)]
        return lambda: torch.autograd.grad(
            function(layer, *inputs), leaves, gradients, allow_unused=True
        )


class _Applied(nn.Module):
    def __init__(self, function: Function, layer: nn.Module) -> None:
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(self.layer, *inputs)


def _tensors(output: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return output if isinstance(output, tuple) else (output,)


@contextlib.contextmanager
def _noting(rival: str) -> Iterator[None]:
    """A rival that fails, as ``torch.compile`` does without a C++ compiler, is only left out."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise Unavailable(f"{rival} failed, so it is left out there: {cause}") from error


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """The exporter narrates its work, and warns of operations that no norm has."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(before)
