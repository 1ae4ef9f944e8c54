"""``bench``: time layers against their rivals."""

import functools

import torch

from normkit._options import check_int
from normkit.lab.bench.planning import Names, listed, plan
from normkit.lab.bench.results import RIVALS, Benchmark, Setup, Timing
from normkit.lab.bench.turns import take_turns
from normkit.lab.bench.workload import Unavailable, Workload
from normkit.lab.train.machine import usable_device, versions
from normkit.report.terminal import Progress


def bench(
    layers: Names = "layernorm,rmsnorm,dyt",
    *,
    shapes: Names = (),
    dtypes: Names = "float32",
    passes: Names = "forward,training",
    rivals: Names = RIVALS,
    rounds: int = 15,
    device: str = "cpu",
    progress: bool = False,
) -> Benchmark:
    """Time layers against eager PyTorch, ``torch.compile``, ONNX Runtime and a copy.

    Each list may be one string with commas. Timing ``torch.compile`` clears its caches in this
    process.

    Args:
        layers: Variants, such as ``"seednorm:num_heads=4"``, or ``"all"`` for the fused layers
            that have a plain rival.
        shapes: Such as ``"512x768"``. Token norms take those of two or three axes, and feature-map
            norms those of four or five, in both memory formats.
        passes: ``"forward"``, without gradient, and ``"training"``, forward plus backward.
        rounds: Turns that each rival takes.

    Example:
        >>> result = bench("rmsnorm", shapes="8x64", passes="forward", rivals="eager", rounds=3)
        >>> sorted(result.timings[0].seconds)
        ['eager', 'normkit']
    """
    setups, names = plan(layers, shapes, dtypes, passes), listed("rival", rivals, RIVALS)
    check_int("rounds", rounds, at_least=2)
    place = usable_device(device)
    wait = functools.partial(torch.get_device_module(place).synchronize, place)
    notices: dict[str, None] = {}

    def timing(setup: Setup) -> Timing:
        workload, calls = Workload(setup, place), {}
        with torch.set_grad_enabled(setup.backward):
            for name in ("normkit", *names):
                try:
                    calls[name] = getattr(workload, name)()
                except Unavailable as reason:
                    notices[str(reason)] = None
            return Timing(setup, take_turns(calls, rounds, wait))

    timings = []
    with torch.random.fork_rng(devices=[]), Progress(len(setups), visible=progress) as bar:
        # A shape or an option that does not fit is refused before the long work starts.
        for setup in {(setup.layer, setup.shape): setup for setup in setups}.values():
            bar.update(0, f"Checking {setup.layer}")
            Workload(setup, place)
        for done, setup in enumerate(setups):
            bar.update(done, str(setup))
            timings.append(timing(setup))
    return Benchmark(timings, versions(place), list(notices))
