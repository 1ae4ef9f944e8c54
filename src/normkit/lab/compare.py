"""``compare``: check everything, then run what is left, saving after each run."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from normkit.errors import OptionError
from normkit.lab.config import Settings
from normkit.lab.config_file import read_config
from normkit.lab.data.inputs import Inputs
from normkit.lab.distributed.context import DistributedContext
from normkit.lab.distributed.launching import joined
from normkit.lab.models import building
from normkit.lab.results.comparison import Comparison
from normkit.lab.results.folder import OutputFolder, differences
from normkit.lab.train import machine
from normkit.lab.train.checkpoint import Checkpoints
from normkit.lab.train.dry_run import dry_run
from normkit.lab.train.trainer import Needs, Trainer
from normkit.report.terminal import Progress

PathLike: TypeAlias = str | os.PathLike[str]


def compare(
    data: PathLike | Iterable[PathLike] = (),
    *,
    output: PathLike | None = None,
    config: PathLike | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Comparison:
    """Train a model under each variant, and compare the validation losses.

    Every variant gets the same batches, the same starting weights, a grid of learning rates,
    and its own paper's recipe.

    Under ``torchrun``, every process must make the same call. They share each batch, and all
    return the results that one process would, up to rounding. Only the first reads the data,
    writes the output and shows progress.

    Args:
        data: One or more text files; by default, Python's language reference. With
            ``model="resnet"`` or ``"vit"``, a folder with a folder of images for each class.
        output: A folder for ``results.json`` and ``report.html``. If it holds an unfinished
            comparison with these settings, that one is resumed. By default nothing is written.
        config: A TOML file of settings. Arguments override it.
        overwrite: Discard any comparison that ``output`` holds.
        progress: Show progress on standard error.
        **settings: The fields of :class:`Settings`, such as ``norms``, ``placements``, ``steps``.

    Example:
        >>> result = compare(norms="rmsnorm,dyt", steps=2, seeds=2, blocks=1, progress=False)
        >>> [(run["variant"], run["seed"]) for run in result.runs]
        [('rmsnorm', 0), ('rmsnorm', 1), ('dyt', 0), ('dyt', 1)]
    """
    values = ({} if config is None else read_config(Path(config))) | settings
    configured = values.pop("data", [])
    files = [Path(data)] if isinstance(data, str | os.PathLike) else [Path(name) for name in data]
    files = files or configured
    chosen = Settings.from_mapping(values)

    with contextlib.ExitStack() as stack:
        team = stack.enter_context(joined(chosen.device))
        _check_team(team, chosen)
        device = machine.usable_device(chosen.device)
        stack.enter_context(machine.ready_to_train(device))
        visible = progress and team.leads
        inputs = Inputs(files, chosen, team)
        architecture, choices = inputs.architecture, building.choices(chosen)
        variants = {name: building.describe(c, chosen, architecture) for name, c in choices.items()}
        machine.check_memory(device, building.rough_bytes(chosen, inputs.vocabulary, architecture))

        folder = None if output is None else OutputFolder(Path(output), team)
        if folder:
            stack.enter_context(folder.held([*files, *([] if config is None else [Path(config)])]))
            if not overwrite:
                folder.check(chosen)
        loaded = inputs.read(folder.scratch if folder else None, visible)
        trainer = Trainer(chosen, loaded, choices, architecture, team)
        comparison = Comparison(chosen, loaded.describe(), variants, _versions(trainer))
        bar = stack.enter_context(Progress(comparison.planned * chosen.steps, visible=visible))
        needs = _prepare(comparison, trainer, bar)
        if folder:
            comparison = folder.begin(comparison, overwrite)
        _run_remaining(comparison, trainer, needs, bar, folder)
        if folder:
            folder.finish(comparison)
    return comparison


def _check_team(team: DistributedContext, settings: Settings) -> None:
    own = settings.to_dict() | {"parallel": settings.parallel}
    changes = differences(team.led(lambda: own), own)
    if team.any(bool(changes)):
        raise OptionError(
            f"The processes were given different settings{''.join(f': {c}' for c in changes[:1])}. "
            "Make the same call in each."
        )
    if settings.batch_size % team.size:
        fitting = -(-settings.batch_size // team.size) * team.size
        raise OptionError(
            f"batch_size is that of all processes together, and {team.size} cannot share "
            f"{settings.batch_size} evenly. Choose a multiple of {team.size}, such as {fitting}."
        )


def _versions(trainer: Trainer) -> dict[str, str]:
    settings, team = trainer.settings, trainer.team
    versions = machine.versions(machine.usable_device(settings.device))
    if team.size > 1:
        versions["hardware"] = f"{team.size} × {versions['hardware']}, under {settings.parallel}"
    if trainer.architecture:
        versions["transformers"] = trainer.architecture.version
    return team.led(lambda: versions)


def _prepare(comparison: Comparison, trainer: Trainer, bar: Progress) -> dict[str, Needs]:
    """Rehearse each variant, and note in the comparison what that shows."""
    for notice in comparison.data["notices"]:
        bar.say(notice)
    if comparison.settings.parallel == "fsdp" and not trainer.is_sharded:
        bar.say("There is one process, so nothing is sharded. torchrun starts several.")
    if trainer.architecture:
        comparison.configuration = trainer.architecture.configuration
        comparison.notices.append(trainer.architecture.notice())
    needs = {}
    for name, variant in comparison.variants.items():
        bar.update(0, f"preparing {name}")
        needs[name], variant["signature"], notices = dry_run(trainer, name)
        comparison.notices += notices
    return needs


def _run_remaining(
    comparison: Comparison,
    trainer: Trainer,
    needs: Mapping[str, Needs],
    bar: Progress,
    folder: OutputFolder | None,
) -> None:
    settings, planned, team = comparison.settings, comparison.planned, trainer.team
    checkpoints = None
    if folder:
        every = settings.checkpoint_seconds
        checkpoints = Checkpoints(folder.scratch, every, settings.device, team, bar.say)
    if comparison.finished:
        bar.say(f"Resuming: {len(comparison.finished)} of {planned} runs are done.")
    while entry := comparison.next_run():
        done, planned = len(comparison.finished), comparison.planned
        bar.update(done * settings.steps, str(entry), total=planned * settings.steps)
        label = f"[{done + 1}/{planned}] {entry}"

        def on_step(step: int, loss: float, done: int = done, label: str = label) -> None:
            bar.update(done * settings.steps + step, f"{label}: loss {loss:.3f}")

        own = trainer.run(entry, needs[entry.variant], on_step, checkpoints)
        run = team.led(own.copy)  # each process has a clock of its own
        comparison.finished.append(run)
        if folder:
            folder.save(comparison)
        outcome = "diverged" if run["diverged"] else f"tuning loss {run['tune_loss']:.3f}"
        bar.say(f"{label}: {outcome}")
