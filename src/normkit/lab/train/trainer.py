"""One run: a variant, a seed and a learning rate."""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from normkit.functional.ranks import gathered
from normkit.lab.config import Settings
from normkit.lab.data.batches import Batch, Data
from normkit.lab.distributed import parallel
from normkit.lab.distributed.context import DistributedContext
from normkit.lab.distributed.whole_batch import mixing_layers
from normkit.lab.models import building
from normkit.lab.models.architecture import Architecture
from normkit.lab.results.run import Entry, Run
from normkit.lab.train.checkpoint import Checkpoints, State
from normkit.lab.train.history import History, Score
from normkit.lab.train.memory import model_bytes, optimizer_bytes
from normkit.lab.train.optimizers import OptimizerPlan
from normkit.lab.train.signals import Signals
from normkit.lab.variants import Choice
from normkit.nn.placements.base import Setup
from normkit.optim import Attachment, attach

_WARMUP_SHARE, _FINAL_SHARE, _CLIP = 0.1, 0.1, 1.0
_SMALLEST_SCALE = 2.0**-14
_VALIDATIONS = 4
_EVALUATION_BATCH = 24
_FEWEST_OUTPUTS = 10  # with two classes, mere overfitting can double a blind guess's loss
_SEEDS_A_RANK = 1 << 16  # more than a comparison can have


def schedule(step: int, steps: int, warms_up: bool = True) -> float:
    """The share of the peak rate at ``step``, from 1: a linear warm-up, then a cosine."""
    warmup = math.ceil(_WARMUP_SHARE * steps) if warms_up else 1
    if step <= warmup:
        return step / warmup
    cosine = math.cos(math.pi * (step - warmup) / (steps - warmup))
    return _FINAL_SHARE + (1 - _FINAL_SHARE) * (1 + cosine) / 2


class Needs(NamedTuple):
    """What a variant's rehearsal tells its runs."""

    activation_bytes: int
    has_unused_parameters: bool


@dataclass(frozen=True)
class Trainer:
    """Trains variants under one set of conditions.

    In a team, each process takes a share of every batch, and all get the same losses.
    """

    settings: Settings
    data: Data
    choices: Mapping[str, Choice]
    architecture: Architecture | None = None
    team: DistributedContext = field(default_factory=DistributedContext)

    @property
    def blown_up(self) -> float:
        """A finite loss of twice a blind guess's has diverged all the same."""
        return 2 * math.log(max(self.data.outputs, _FEWEST_OUTPUTS))

    @property
    def is_sharded(self) -> bool:
        return self.team.size > 1 and self.settings.parallel == "fsdp"

    def build(self, variant: str, seed: int) -> nn.Module:
        settings, choice = self.settings, self.choices[variant]
        model = building.build(choice, settings, self.data.outputs, seed, self.architecture)
        if self.team.size == 1:
            return model.to(settings.device)
        return parallel.placed(model, settings.device, sharded=self.is_sharded)

    def optimizer_plan(self, variant: str) -> OptimizerPlan:
        return OptimizerPlan(self.choices[variant].optimizer, self.settings, self.architecture)

    def share(self, batch: Batch) -> Batch:
        return Batch(*map(self.team.share, batch)).to(self.settings.device)

    def logits(self, model: nn.Module, inputs: Tensor) -> Tensor:
        dtype = getattr(torch, self.settings.precision)
        mixed = dtype != torch.float32
        with torch.autocast(inputs.device.type, dtype) if mixed else contextlib.nullcontext():
            return model(inputs).flatten(0, -2).float()

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return cross_entropy(self.logits(model, batch.inputs), batch.targets.flatten())

    def evaluation_batch(self, model: nn.Module) -> int:
        """A layer that mixes samples may do so in eval, and gets the batches of one process."""
        ways = 1 if mixing_layers(model) else self.team.size
        if self.settings.tokenizer:  # its logits take most of the memory, so no more than a step's
            return self.settings.batch_size // ways
        return max(2 * self.settings.batch_size // ways, _EVALUATION_BATCH)

    @torch.no_grad()
    def evaluate(self, model: nn.Module, split: str) -> Score:
        """Score a split, whose batches the processes take in turn."""
        team, loss, right, count = self.team, 0.0, 0.0, 0.0
        model.eval()
        batches = self.data.held_out(split, self.evaluation_batch(model), self.settings.eval_tokens)
        while turn := list(itertools.islice(batches, team.size)):
            # A process with no batch left repeats one, as the others need its shards.
            inputs, targets = turn[team.rank % len(turn)].to(self.settings.device)
            logits, targets = self.logits(model, inputs), targets.flatten()
            if team.rank < len(turn):
                loss += cross_entropy(logits, targets, reduction="sum").item()
                right += (logits.argmax(-1) == targets).sum().item()
                count += len(targets)
        model.train()
        loss, right, count = team.sum(loss, right, count)
        return Score(loss / count, right / count)

    def start(self, entry: Entry, model: nn.Module, steps: int) -> tuple[State, Attachment]:
        optimizer = self.optimizer_plan(entry.variant).build(model, entry.learning_rate)
        kind = torch.device(self.settings.device).type
        scaler = torch.amp.GradScaler(kind, enabled=self.settings.precision == "float16")
        attachment = attach(model, optimizer, steps=steps, scaler=scaler)
        return State(entry, model, optimizer, scaler, History()), attachment

    def step(
        self, model: nn.Module, state: State, attachment: Attachment, batch: Batch
    ) -> tuple[float, float]:
        """Update the model, and return the loss and the gradient's norm.

        In float16 an overflow makes the scaler skip the update. The batch is then taken again at
        the lower scale, or some variants would get fewer updates than others.
        """
        optimizer, scaler = state.optimizer, state.scaler
        while True:
            optimizer.zero_grad()
            loss = self.loss(model, batch)
            scaler.scale(loss + attachment.auxiliary_loss()).backward()
            scaler.unscale_(optimizer)
            length = nn.utils.clip_grad_norm_(model.parameters(), _CLIP)
            gradient_norm = gathered(length).item()
            scaler.step(optimizer)
            scaler.update()
            # This waits for the device, so the caller's clock is right.
            value = self.team.sum(loss.item())[0] / self.team.size
            if math.isfinite(gradient_norm) or not (scaler.is_enabled() and math.isfinite(value)):
                return value, gradient_norm
            if scaler.get_scale() < _SMALLEST_SCALE:
                return math.nan, gradient_norm

    def run(
        self,
        entry: Entry,
        needs: Needs,
        on_step: Callable[[int, float], None],
        checkpoints: Checkpoints | None,
    ) -> Run:
        """Train from the start, or from the entry's checkpoint."""
        steps, device = self.settings.steps, self.settings.device
        model = self.build(entry.variant, entry.seed)
        # For any method that draws random numbers. On a whole batch all must draw the same ones.
        stream = 0 if mixing_layers(model) else self.team.rank
        torch.manual_seed(entry.seed + _SEEDS_A_RANK * stream)
        state, attachment = self.start(entry, model, steps)
        peaks = [group["lr"] for group in state.optimizer.param_groups]
        if checkpoints:
            checkpoints.restore(state)
        joined = model
        if self.team.size > 1 and not self.is_sharded:
            joined = parallel.replicated(model, has_unused=needs.has_unused_parameters)
        history, warms_up = state.history, getattr(model, "setup", Setup()).warms_up
        signals = Signals(model, history.signal)
        validations = {-(-steps * k // _VALIDATIONS) for k in range(1, _VALIDATIONS + 1)}

        for step, batch in self._batches(entry.seed, done=len(history.losses)):
            own, start = self.share(batch), time.perf_counter()
            for group, peak in zip(state.optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * schedule(step, steps, warms_up)
            loss, gradient_norm = self.step(joined, state, attachment, own)
            history.seconds.append(time.perf_counter() - start)
            history.losses.append(loss)
            history.gradient_norms.append(gradient_norm)
            on_step(step, loss)
            if not math.isfinite(loss):
                break
            if step in validations:
                history.validation[step] = self.evaluate(model, "validation")
                if not self.is_sharded:  # a diagnosis needs the whole model
                    sample = batch.inputs[: self.evaluation_batch(model)].to(device)
                    signals.measure(step, sample, max(1, gradient_norm / _CLIP))
            if checkpoints and step < steps:
                checkpoints.save_if_due(state)
        return self._result(state, needs, batch.targets.numel())

    def _batches(self, seed: int, done: int) -> Iterator[tuple[int, Batch]]:
        batches = self.data.training_batches(self.settings.batch_size, seed, done)
        return zip(range(done + 1, self.settings.steps + 1), batches, strict=False)

    def _result(self, state: State, needs: Needs, targets: int) -> Run:
        entry, model, history = state.entry, state.model, state.history
        final = history.validation.get(self.settings.steps, Score(math.nan, math.nan))
        tune_loss = self.evaluate(model, "tune").loss if math.isfinite(final.loss) else math.nan
        # The tuning loss decides a blow-up: validation must not steer the choice of rate.
        diverged = not tune_loss < self.blown_up
        state_bytes = optimizer_bytes(state.optimizer)
        return Run(
            variant=entry.variant,
            seed=entry.seed,
            learning_rate=entry.learning_rate,
            blocks=entry.blocks,
            width=entry.width,
            shorter=[],
            spikes=None,
            val_loss=None if diverged else final.loss,
            tune_loss=None if diverged else tune_loss,
            val_accuracy=None if diverged else final.accuracy,
            diverged=diverged,
            steps=len(history.losses),
            tokens_per_second=targets / statistics.median(history.seconds),
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            memory_bytes=needs.activation_bytes + model_bytes(model) + state_bytes,
            activation_bytes=needs.activation_bytes,
            optimizer_bytes=state_bytes,
            curves=history.curves(self.settings.steps),
        )
