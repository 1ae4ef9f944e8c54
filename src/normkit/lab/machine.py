"""The machine that an experiment runs on."""

import contextlib
import importlib.metadata
import os
import platform
from collections.abc import Iterator

import torch

import normkit
from normkit._model.state import preserved
from normkit.errors import OptionError


def usable_device(name: str) -> torch.device:
    """Return a device that has computed something, or say why it cannot."""
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except Exception as error:  # each backend has its own way of being absent
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise OptionError(
            f"Cannot run on device {name!r}: {cause}. Use 'cpu', or a device that this build of "
            "torch supports."
        ) from None
    return device


def check_memory(device: str, needed: int) -> None:
    """Refuse at once what would bring the machine to a halt. An accelerator refuses by itself."""
    if device.startswith("cpu") and hasattr(os, "sysconf"):
        installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if needed > installed:
            raise OptionError(
                f"These settings need about {needed / 2**30:,.0f} GiB, and this machine has "
                f"{installed / 2**30:,.0f}. Lower the model's size, batch size or input size."
            )


@contextlib.contextmanager
def ready_to_train(device: torch.device) -> Iterator[None]:
    """Turn gradients on whatever the caller's mode, and leave its random state as it was."""
    others = [] if device.type == "cpu" else [device]
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.random.fork_rng(others, device_type=device.type),
        preserved(torch.nn.Module()),  # the generators of Python and NumPy too
    ):
        yield


def versions(device: torch.device) -> dict[str, str]:
    processor = f"{platform.machine()} with {torch.get_num_threads()} threads"
    return {
        "normkit": normkit.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),  # only this names the build, as in 2.9.1+cu128
        **{name: importlib.metadata.version(name) for name in ("numba", "numpy")},
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
    }
