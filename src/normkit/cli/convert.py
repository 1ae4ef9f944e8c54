"""``normkit convert``."""

import statistics
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from normkit.cli.options import Model, Quiet, TrustRemoteCode
from normkit.errors import FileError, OptionError

_TIMING_SECONDS = 1.0


def convert(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="Folder for the result.")],
    swap: Annotated[
        str | None, typer.Option(help="Replace norms by this method, as in dyt:alpha_init=0.8.")
    ] = None,
    fold: Annotated[bool, typer.Option("--fold", help="Fold norms into their neighbours.")] = False,
    to_rmsnorm: Annotated[
        bool, typer.Option("--to-rmsnorm", help="Turn LayerNorm into an equal RMSNorm.")
    ] = False,
    accelerate: Annotated[
        bool, typer.Option("--accelerate", help="Put fused kernels behind the norms.")
    ] = False,
    where: Annotated[
        list[str] | None, typer.Option(help="Only norms of this kind or name; a glob. Repeatable.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a model that normkit saved there.")
    ] = False,
    quiet: Quiet = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Rewrite a model's norms, check the result, and save it.

    Rewrites run in the order --to-rmsnorm, --swap, --fold, --accelerate.
    """
    if not (swap or fold or to_rmsnorm or accelerate):
        raise OptionError("Nothing to do. Give --swap NAME, --fold, --to-rmsnorm or --accelerate.")
    if Path(model).resolve() == output.resolve():
        raise FileError(f"{output} is the input. Choose another folder for the result.")

    from normkit import _hf, rewrite
    from normkit._model.inputs import Example
    from normkit.report import terminal
    from normkit.rewrite import serialization, targets
    from normkit.rewrite.changes import Baseline

    steps: dict[str, Any] = {"to_rmsnorm": rewrite.to_rmsnorm} if to_rmsnorm else {}
    if swap:
        targets.resolve(swap, {})  # a mistake shows before the model loads
        steps["swap"] = lambda network, example, where: rewrite.swap(
            network, swap, example, where=where
        )
    steps |= {"fold": rewrite.fold} if fold else {}
    steps |= {"accelerate": rewrite.accelerate} if accelerate else {}
    serialization.check_destination(output, overwrite=overwrite)

    if not quiet:
        terminal.say(f"Loading {model}")
    with _hf.without_progress_bars(quiet):
        network = serialization.load_any(model, trust_remote_code=trust_remote_code)
    example = _hf.example_for(network)
    baseline = Baseline(network, [Example.of(network, _hf.example_for(network, seed=1))])
    before = _milliseconds(network, example)
    for name, step in steps.items():
        if not quiet:
            terminal.say(f"Running {name}")
        changes = step(network, example, where=where)
        terminal.show(*changes._report())
        changes._forget()
    after, error = _milliseconds(network, example), baseline.error()
    rewrite.save(network, output, overwrite=overwrite)
    terminal.tell(
        f"\nRelative error of the whole, on other input: {error:.1e}.\n"
        f"Time for one forward pass: {before:.1f} ms before, {after:.1f} ms after.\n"
        f"Saved. Open it with normkit.load({str(output)!r})."
    )


def _milliseconds(network: Any, example: dict[str, Any]) -> float:
    import torch

    times: list[float] = []
    with torch.no_grad():
        network(**example)  # kernels compile on first use
        while len(times) < 3 or sum(times) < _TIMING_SECONDS:
            start = time.perf_counter()
            network(**example)
            times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)
