"""Verifies and times one case in one mode."""

import re
from functools import lru_cache, partial
from math import nan, prod
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

import clocks
import pyconv
import sides
from report import Row, Settings, Timing
from suites import DTYPE_NAMES, Case, Mode

# The promised relative errors. In float64 the reference is allowed as much error again.
TOLERANCE = {"f64": 2e-13, "f32": 5e-6, "tf32": 1e-3, "f16": 1e-3, "bf16": 8e-3}

# Where each pass's results lie among those of a step.
STEP_RESULTS = {"step": slice(3), "forward": slice(1), "dx": slice(1, 2), "dw": slice(2, 3)}


def set_up(settings: Settings) -> dict[str, Any]:
    """Prepares this process for measuring, and describes it."""
    threads = settings.threads or pyconv.get_num_threads()
    pyconv.set_num_threads(threads)
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True
    if settings.device == "cuda":
        processor = torch.cuda.get_device_name()
    else:
        processor = "".join(
            re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]
        )
    return {
        "processor": processor,
        "threads": threads,
        "pyconv": pyconv.__version__,
        "torch": str(torch.__version__),
    }


@lru_cache(maxsize=1)
def _operands(case: Case, dtype: torch.dtype, device: str, relu: bool) -> dict[str, Tensor]:
    """Gaussian and channels-first."""
    generator = torch.Generator(device).manual_seed(0)
    draw = partial(torch.randn, generator=generator, dtype=dtype, device=device)
    operands = {"x": draw(case.x)} | ({} if case.w is None else {"w": draw(case.w)})
    if relu:
        operands["x"].relu_()
    operands["dy"] = draw(sides.our_forward(case, operands)().shape)
    if case.op == "multiply_double_backward":
        operands |= {"ddx": draw(case.x), "ddw": draw(case.w)}
    return operands


@lru_cache(maxsize=1)
def _reference(case: Case, dtype: torch.dtype, device: str, relu: bool) -> list[Tensor]:
    """PyTorch's float64 results for those operands."""
    exact = {name: t.double() for name, t in _operands(case, dtype, device, relu).items()}
    if case.alone_with_rows:
        exact["x"] = exact["x"][:, :, : case.alone_with_rows + exact["w"].shape[2] - 1]
    # Without cuDNN the reference needs no autotuning, and leaves nothing in the peer's plan cache.
    torch.backends.cudnn.enabled = False
    try:
        results = sides.peer(case, exact)["step" if case.step else "forward"]()
    finally:
        torch.backends.cudnn.enabled = True
    return sides.tensors_in(results)


def _channels_last(tensor: Tensor) -> Tensor:
    if tensor.ndim < 3:
        return tensor
    return tensor.new_empty(tensor.movedim(1, -1).shape).movedim(-1, 1).copy_(tensor)


def _misaligned(tensor: Tensor) -> Tensor:
    memory = tensor.new_empty(tensor.numel() + 1)
    return memory.as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


def _scratch_bytes(call: clocks.Call) -> int:
    """GPU memory that a call takes from PyTorch's allocator and gives back."""
    torch.cuda.reset_peak_memory_stats()
    results = call()
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return scratch


class Trial:
    """One case in one mode: its operands, and both sides' passes."""

    def __init__(self, case: Case, mode: Mode, settings: Settings) -> None:
        self.case, self.mode, self.settings = case, mode, settings
        self.dtype, device = getattr(torch, DTYPE_NAMES[mode.arithmetic]), settings.device
        self.operands = _operands(case, self.dtype, device, settings.relu)
        if mode.channels_last:
            self.operands = {name: _channels_last(t) for name, t in self.operands.items()}
        if case.misaligned:
            self.operands = {name: _misaligned(t) for name, t in self.operands.items()}
        self.keywords: dict[str, Any] = {"precision": "tf32"} if mode.arithmetic == "tf32" else {}
        if case.is_convolution and settings.workspace_mb is not None:
            self.keywords["workspace_mb"] = settings.workspace_mb
        self.ours = sides.ours(case, self.operands, **self.keywords)
        self.peer = sides.peer(case, self.operands)
        self.gradients = [name for name in ("dx", "dw") if case.step and name in self.ours]
        self.clock = clocks.HostClock(device) if case.host_time else clocks.device_clock(device)
        torch.backends.cudnn.allow_tf32 = mode.arithmetic == "tf32"
        torch.backends.cuda.matmul.allow_tf32 = mode.arithmetic == "tf32"

    def verify(self, name: str, call: clocks.Call) -> float:
        """The largest relative L2 error among a pass's results. Raises if that is too large."""
        if self.settings.device == "cuda":
            # The allocator hands the same blocks out again: they must not hold right answers.
            torch._foreach_mul_(sides.tensors_in(call()), nan)
        right = _reference(self.case, self.dtype, self.settings.device, self.settings.relu)
        right = right[STEP_RESULTS[name]] if self.case.step else right
        errors = []
        for got, want in zip(sides.tensors_in(call()), right, strict=True):
            if self.case.alone_with_rows:
                got = got[:, :, : self.case.alone_with_rows]
            if got.squeeze().shape != want.squeeze().shape:
                raise ArithmeticError(f"{name}: shape {got.shape}, expected {want.shape}")
            errors.append(float(torch.dist(got.double(), want.reshape(got.shape)) / want.norm()))
        if not all(error <= TOLERANCE[self.mode.arithmetic] for error in errors):
            raise ArithmeticError(f"{name}: errors of {', '.join(f'{e:.1e}' for e in errors)}")
        return max(errors)

    def ceilings(self) -> dict[str, float]:
        device, tf32 = self.settings.device, self.mode.arithmetic == "tf32"
        ceilings = {"GB/s": clocks.copy_bandwidth(device) / 1e9}
        if self.case.is_convolution:
            # The CPU computes 16-bit types in float32.
            dtype = torch.float32 if device == "cpu" and self.dtype.itemsize == 2 else self.dtype
            ceilings[f"{self.mode.arithmetic} GFLOP/s"] = (
                clocks.gemm_rate(device, dtype, tf32) / 1e9
            )
        return ceilings

    def floor_us(self, name: str) -> float:
        """The larger of compulsory bytes over bandwidth and direct FLOPs over the GEMM rate."""
        x, y = self.operands["x"], self.operands["dy"]
        inputs = x.nbytes + (self.operands["w"].nbytes if "w" in self.operands else 0)
        passes = 1 + len(self.gradients) if name == "step" else 1
        traffic = passes * (inputs + y.nbytes)
        if self.case.op == "multiply" and name == "step":
            traffic -= y.nbytes  # one pass over dz makes both gradients
        elif self.case.op == "multiply_double_backward":
            traffic = 3 * inputs + 2 * y.nbytes
        bandwidth, *rate = self.ceilings().values()
        if not rate:
            return traffic / bandwidth / 1e3
        features = y if self.case.op == "conv" else x
        flops = 2 * passes * features.numel() * prod(self.operands["w"].shape[1:])
        return max(traffic / bandwidth, flops / rate[0]) / 1e3

    def time(self, *calls: clocks.Call) -> list[tuple[float, float]]:
        """Microseconds of (device, host) time for each call."""
        readings = clocks.medians(self.clock, calls, self.settings.repeats, self.settings.budget)
        return [(seconds * 1e6, host * 1e6) for seconds, host in readings]

    def compare(self, name: str, with_peer: bool) -> Timing:
        error = self.verify(name, self.ours[name])
        if with_peer:
            self.peer[name]()
        ours, *peer = self.time(self.ours[name], *[self.peer[name]] * with_peer)
        peer_us, peer_host_us = peer[0] if peer else (None, None)
        floor_us = None if self.case.host_time else self.floor_us(name)
        return Timing(*ours, peer_us, peer_host_us, floor_us, error)

    def plan(self, name: str) -> Any:
        call = cast("partial[Any]", self.ours[name])
        return pyconv.explain(call.func, *call.args, **call.keywords)

    def planned_algorithms(self) -> dict[str, str]:
        names = {"forward": self.plan("forward").algorithm}
        if self.case.step:
            names["dx"], names["dw"], _ = self.plan("backward").algorithm
        return names

    def time_algorithms(self, name: str, row: Row) -> dict[str, float]:
        """Microseconds for each algorithm that accepts the pass."""
        op, times = self.case.op + ("" if name == "forward" else "_backward"), {}
        for algorithm in pyconv.algorithms(op, self.settings.device):
            call = partial(self.ours[name], algorithm=algorithm)
            try:
                self.verify(name, call)
            except pyconv.UnsupportedError:
                continue
            except ArithmeticError as error:
                row.failures.append(f"{algorithm}: {error}")
                continue
            times[algorithm] = self.time(call)[0][0]
        return times

    def scratch_mb(self, side: sides.Passes) -> float | None:
        names = ["forward", "backward"] if self.case.step else ["forward"]
        if self.settings.device == "cuda":
            return max(_scratch_bytes(side[name]) for name in names) / 2**20
        if side is self.ours and self.case.is_convolution:
            return float(max(self.plan(name).workspace_bytes for name in names) / 2**20)
        return None

    def peer_can_run(self) -> bool:
        try:
            self.peer["forward"]()
        except NotImplementedError:
            return False
        return True

    def fill(self, row: Row) -> None:
        settings, case = self.settings, self.case
        if case.is_convolution:
            row.algorithms = self.planned_algorithms()
        with_peer = settings.peer and not case.alone_with_rows and self.peer_can_run()
        for name in ["forward", *self.gradients * settings.passes, *["step"] * case.step]:
            try:
                row.timings[name] = self.compare(name, with_peer)
            except ArithmeticError as error:
                row.failures.append(str(error))
        row.ceilings = {} if case.host_time else self.ceilings()
        row.scratch_mb = self.scratch_mb(self.ours)
        row.peer_scratch_mb = self.scratch_mb(self.peer) if with_peer else None
        if settings.algorithms:
            row.algorithm_us = {name: self.time_algorithms(name, row) for name in row.algorithms}


def measure(suite: str, case: Case, mode: Mode, settings: Settings) -> Row:
    """The case's row. Raises only if the process is unfit to go on, having lost its GPU context."""
    row = Row(suite, case.name, mode.name, case.classes)
    try:
        Trial(case, mode, settings).fill(row)
    except Exception as error:
        row.failures.append(f"{type(error).__name__}: {error}")
    try:
        torch.get_device_module(settings.device).synchronize()
    except RuntimeError as error:
        raise RuntimeError(f"{row.algorithms} {row.failures[:1] or error}") from None
    return row
