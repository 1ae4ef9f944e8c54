"""``normkit convert``."""

import itertools
import statistics
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from normkit.cli.options import Quiet, TrustRemoteCode
from normkit.cli.task import TaskOption, load_task
from normkit.errors import FileError, OptionError

_TIMING_SECONDS = 1.0


def convert(
    output: Annotated[Path, typer.Option("--output", "-o", help="Folder for the result.")],
    model: Annotated[
        str | None, typer.Argument(help="A hub name, or a model's folder. Or give --task.")
    ] = None,
    task: TaskOption = None,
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

    Rewrites run in the order --to-rmsnorm, --swap, --fold, --accelerate. With --task, they are
    checked on the task's validation batches.
    """
    if bool(model) == bool(task):
        raise OptionError("Give either a model, or your own with --task mine.py:task.")
    if not (swap or fold or to_rmsnorm or accelerate):
        raise OptionError("Nothing to do. Give --swap NAME, --fold, --to-rmsnorm or --accelerate.")
    if model and Path(model).resolve() == output.resolve():
        raise FileError(f"{output} is the input. Choose another folder for the result.")

    from normkit import rewrite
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
        terminal.say(f"Loading {model or task}")
    network, example, other = (
        _from_task(task) if task else _from_name(str(model), quiet, trust_remote_code)
    )
    baseline = Baseline(network, [other])
    before = _milliseconds(network, example)
    for name, step in steps.items():
        if not quiet:
            terminal.say(f"Running {name}")
        changes = step(network, example, where=where)
        terminal.show(*changes._report())
        changes._forget()
    after, error = _milliseconds(network, example), baseline.error()
    rewrite.save(network, output, overwrite=overwrite)
    arguments = repr(str(output)) + (", task.build()" if task else "")
    checked_on = "the example" if other is example else "other input"
    terminal.tell(
        f"\nRelative error of the whole, on {checked_on}: {error:.1e}.\n"
        f"Time for one forward pass: {before:.1f} ms before, {after:.1f} ms after.\n"
        f"Saved. Open it with normkit.load({arguments})."
    )


def _from_name(name: str, quiet: bool, trust_remote_code: bool) -> tuple[Any, Any, Any]:
    """Return a transformers model, an example to rewrite it on, and another to check it on."""
    from normkit import _hf
    from normkit._model.inputs import Example
    from normkit.rewrite import loading, serialization

    with _hf.without_progress_bars(quiet):
        network = loading.load_any(name, trust_remote_code=trust_remote_code)
        if not Path(name).is_dir():
            serialization.fetch_companions(name)
    first, second = (Example.of(network, _hf.example_for(network, seed)) for seed in (0, 1))
    return network, first, second


def _from_task(reference: str) -> tuple[Any, Any, Any]:
    """Return a task's model, and its first two validation batches or twice the only one."""
    from normkit._model.batches import as_batches

    task = load_task(reference)
    network = task.build(seed=0).eval()
    batches = itertools.islice(as_batches(network, task.validation, loss=task.loss), 2)
    if not (calls := [task.call(network, batch) for batch in batches]):
        raise OptionError(f"The task in {reference} has no validation batch. Give it one.")
    return network, calls[0], calls[-1]


def _milliseconds(network: Any, example: Any) -> float:
    import torch

    times: list[float] = []
    with torch.no_grad():
        network(*example.args, **example.kwargs)  # kernels compile on first use
        while len(times) < 3 or sum(times) < _TIMING_SECONDS:
            start = time.perf_counter()
            network(*example.args, **example.kwargs)
            times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)
