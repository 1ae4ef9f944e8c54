"""``compare``: check everything, then run what is left, saving after each run."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from torch import nn
from torch.utils.data import DataLoader

from normkit._model.select import Where
from normkit.errors import OptionError
from normkit.lab import machine
from normkit.lab.built_in_tasks import prepare_built_in
from normkit.lab.config import SETTINGS, Settings, Size, read_config
from normkit.lab.distributed.context import DistributedContext
from normkit.lab.distributed.launching import joined
from normkit.lab.own_task import prepare_own
from normkit.lab.results.comparison import Comparison
from normkit.lab.results.folder import OutputFolder, differences
from normkit.lab.task import Task
from normkit.lab.train.checkpoint import Checkpoints
from normkit.lab.train.dry_run import dry_run
from normkit.lab.train.trainer import Needs, Trainer
from normkit.report.terminal import Progress
from normkit.tables.decoding import Encoding, split_encodings

PathLike: TypeAlias = str | os.PathLike[str]
Names: TypeAlias = str | Sequence[str] | None
Counts: TypeAlias = int | Sequence[int] | None


def compare(
    data: Task | PathLike | Iterable[PathLike] = (),
    *,
    task: Task | None = None,
    norms: Names = None,
    where: Where = None,
    placements: Names = None,
    attentions: Names = None,
    optimizers: Names = None,
    variants: Names = None,
    steps: Counts = None,
    warmup: int | None = None,
    seeds: int | None = None,
    learning_rates: float | Sequence[float] | None = None,
    model: PathLike | None = None,
    tokenizer: PathLike | None = None,
    blocks: Counts = None,
    width: Counts = None,
    heads: int | None = None,
    context: int | None = None,
    image_size: int | None = None,
    batch_size: int | None = None,
    weight_decay: float | None = None,
    eval_tokens: int | None = None,
    device: Any = None,
    precision: Any = None,
    parallel: str | None = None,
    checkpoint_seconds: float | None = None,
    output: PathLike | None = None,
    config: PathLike | None = None,
    encoding: Encoding = None,
    overwrite: bool = False,
    progress: bool = True,
    **misspelt: Any,
) -> Comparison:
    """Train a model under each variant, and say which one to use.

    Every variant gets the same batches, the same initialization, its own search for a learning
    rate, and its paper's recipe. A setting that is left at None has its model's default; see
    :class:`normkit.lab.Settings`.

    Under ``torchrun``, every process must make the same call. They share each batch, and all
    return the results that one process would, up to rounding. Only the first writes the output and
    shows progress.

    Args:
        data: A :class:`normkit.Task` with your own model. Or text files for a language model; by
            default, Python's language reference. Or, with ``model="resnet"`` or ``"vit"``, a
            folder with a folder of images for each class.
        task: The task, by keyword.
        norms: Catalogue names with any options, as in ``"rmsnorm,seednorm:num_heads=4"``. Also
            ``original`` for the model as it came, ``none`` for no norms, and ``revin``.
        where: Which norms of a task's model to replace, as in :func:`normkit.swap`.
        placements: Where the norms of a built-in model go, such as ``"pre,post"``.
        attentions: Its attentions, such as ``"softmax,softmax:qk_norm=head"``.
        optimizers: Such as ``"adamw,muon"``. Each norm runs under every combination of the three.
        variants: In place of those four, the very rows to run, such as ``"rmsnorm/post"``.
        steps: Optimizer steps per run. Several values show how the gaps change with the length.
        warmup: Steps over which the learning rate rises. By default a tenth of the run.
        seeds: How many seeds to run.
        learning_rates: A fixed grid. By default each variant's best is searched for.
        model: ``"gpt"``, ``"resnet"``, ``"vit"``, or a transformers model's name or folder.
        tokenizer: A Hugging Face tokenizer's name or folder. By default a token is a byte.
        blocks: Residual blocks, or several depths.
        width: Channels of the residual stream, or several widths.
        heads: Attention heads.
        context: Tokens per sequence.
        image_size: Pixels per side, after scaling.
        batch_size: Sequences or images per step, in all processes together.
        weight_decay: On the parameters that :func:`normkit.param_groups` selects.
        eval_tokens: The most tokens, images or samples of a held-out split to score.
        device: Any torch device. Under torchrun, a kind of device, such as ``"cuda"``.
        precision: ``"float32"``, or ``"bfloat16"`` or ``"float16"`` under autocast.
        parallel: How several processes hold the model: ``"ddp"`` or ``"fsdp"``.
        checkpoint_seconds: How often the run under way is saved in the output folder.
        output: A folder for ``results.json`` and ``report.html``. If it holds a comparison with
            these settings, its runs are reused. By default nothing is written.
        config: A TOML file of settings. Arguments override it.
        encoding: Of the text files, if they are not UTF-8.
        overwrite: Discard any comparison that ``output`` holds.
        progress: Show progress on standard error.
        **misspelt: Any other keyword raises an error that suggests the nearest setting.

    Example:
        >>> result = compare(norms="rmsnorm,dyt", steps=2, seeds=2, blocks=1, progress=False)
        >>> [(run["variant"], run["seed"]) for run in result.runs]
        [('rmsnorm', 0), ('rmsnorm', 1), ('dyt', 0), ('dyt', 1)]
    """
    given = {name: v for name, v in locals().items() if name in SETTINGS and v is not None}
    encodings = split_encodings(encoding, None)[1]
    values = ({} if config is None else read_config(Path(config), encodings)) | given | misspelt
    configured = values.pop("where", None)
    where = configured if where is None else where
    task, files = _subject(data, task, where, values)
    settings = Settings.from_mapping(values)

    with contextlib.ExitStack() as stack:
        team = stack.enter_context(joined(settings.device))
        _check_team(team, settings)
        stack.enter_context(machine.ready_to_train(machine.usable_device(settings.device)))
        visible = progress and team.leads
        folder = None if output is None else OutputFolder(Path(output), team)
        if folder:
            stack.enter_context(folder.held([*files, *([] if config is None else [Path(config)])]))
            if not overwrite:
                folder.check(settings)
        if task:
            prepared = prepare_own(task, where, settings, team)
        else:
            keep_in = folder.scratch if folder else None
            prepared = prepare_built_in(
                files, settings, team, encoding=encoding, keep_in=keep_in, progress=visible
            )
        trainer = Trainer(settings, prepared, team)
        bar = stack.enter_context(Progress(None, visible=visible))
        comparison, needs = _begin(trainer, bar)
        if folder:
            comparison = folder.begin(comparison, overwrite)
            prepared.on_begin()
        _run_remaining(comparison, trainer, needs, bar, folder)
        if folder:
            folder.finish(comparison)
    return comparison


def _subject(
    data: Any, task: Task | None, where: Where, values: dict[str, Any]
) -> tuple[Task | None, list[Path]]:
    """Return the task or else the files, and note in the settings which of the two it is."""
    if isinstance(data, Task):
        data, task = (), data
    is_many = isinstance(data, Iterable) and not isinstance(data, str | nn.Module | DataLoader)
    paths, is_model = list(data) if is_many else [data], callable(values.get("model"))
    if is_model or not isinstance(task, Task | None) or not all(map(_is_path, paths)):
        raise OptionError(
            "compare takes text files, a folder of images, or a task. For your own model, pass "
            "normkit.Task(model=make_model, train=loader, validation=loader, loss=loss)."
        )
    configured = values.pop("data", [])
    files = list(map(Path, paths)) or configured
    if task is None:
        if where is not None or values.get("model") == "task":
            raise OptionError("where and the model 'task' are for a normkit.Task. Pass one.")
        return None, files
    if files or values.setdefault("model", "task") != "task":
        raise OptionError("A task brings its own model and data. Leave model and the files out.")
    return task, []


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _check_team(team: DistributedContext, settings: Settings) -> None:
    own = settings.to_dict() | {"parallel": settings.parallel}
    changes = differences(team.led(lambda: own), own)
    if team.any(bool(changes)):
        raise OptionError(
            f"The processes were given different settings{''.join(f': {c}' for c in changes[:1])}. "
            "Make the same call in each."
        )
    if settings.batch_size % team.size and not settings.is_task:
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
    return team.led(lambda: versions | trainer.prepared.versions)


def _begin(trainer: Trainer, bar: Progress) -> tuple[Comparison, dict[tuple[str, Size], Needs]]:
    """Take each variant's dry run, and return a comparison that has no runs yet."""
    settings, data = trainer.settings, trainer.prepared.data.describe()
    for notice in data["notices"]:
        bar.say(notice)
    if settings.parallel == "fsdp" and not trainer.is_sharded:
        bar.say("There is one process, so nothing is sharded. torchrun starts several.")
    found = dry_run(trainer, lambda name: bar.update(0, f"dry run of {name}"))
    comparison = Comparison(settings, data, found.variants, _versions(trainer), found.notices)
    comparison.configuration = trainer.prepared.configuration
    return comparison, found.needs


def _run_remaining(
    comparison: Comparison,
    trainer: Trainer,
    needs: Mapping[tuple[str, Size], Needs],
    bar: Progress,
    folder: OutputFolder | None,
) -> None:
    settings, team = comparison.settings, trainer.team
    checkpoints = None
    if folder:
        every = settings.checkpoint_seconds
        checkpoints = Checkpoints(folder.scratch, every, settings.device, team, bar.say)
    if comparison.finished:
        bar.say(f"Resuming: {len(comparison.finished)} of {comparison.planned} runs are done.")
    while entry := comparison.next_run():
        done, planned = len(comparison.finished), comparison.planned
        size = Size(entry.blocks, entry.width)
        label = f"[{done + 1}/{planned}] {entry}"
        label += f", {size.blocks} blocks of width {size.width}" * (len(settings.sizes) > 1)
        bar.update(done * settings.steps, label, total=planned * settings.steps)

        def on_step(step: int, loss: float, done: int = done, label: str = label) -> None:
            bar.update(done * settings.steps + step, f"{label}: loss {loss:.3f}")

        own = trainer.run(entry, needs[entry.variant, size], on_step, checkpoints)
        run = team.led(own.copy)  # each process has a clock of its own
        comparison.finished.append(run)
        if folder:
            folder.save(comparison)
        outcome = "diverged" if run["diverged"] else f"tuning loss {run['tune_loss']:.3f}"
        bar.say(f"{label}: {outcome}")
