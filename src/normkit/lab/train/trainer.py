"""The one training loop: a run of a variant, at a seed, a learning rate and a size."""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit._model.inputs import Example
from normkit._model.state import evaluating
from normkit.functional.ranks import gathered
from normkit.lab.config import Settings, Size
from normkit.lab.data.batches import count_rows, take_rows, to_device
from normkit.lab.distributed import parallel
from normkit.lab.distributed.context import DistributedContext
from normkit.lab.distributed.whole_batch import mixing_layers, set_gathering
from normkit.lab.models.swapping import own_model
from normkit.lab.prepared import PreparedTask
from normkit.lab.results.run import Entry, Run, Stage, storable
from normkit.lab.seeding import seed_python
from normkit.lab.train import optimizers
from normkit.lab.train.checkpoint import Checkpoints, State, rewound
from normkit.lab.train.history import History, Score
from normkit.lab.train.memory import model_bytes, optimizer_bytes
from normkit.lab.train.signals import Signals
from normkit.nn import token_mask
from normkit.nn.placements.base import Setup
from normkit.optim import Attachment, attach

_SMALLEST_SCALE = 2.0**-14
_VALIDATIONS = 4
_EVALUATION_BATCH = 24
_COOL_DOWN_FRACTION = 0.2  # of a shorter length, as in Hägele et al., arXiv:2405.18392
_SEEDS_PER_RANK = 1 << 16  # more than a comparison can have


class Needs(NamedTuple):
    """What a variant's dry run tells its runs.

    Attributes:
        blown_up: A run that ends with a higher loss has diverged, though the loss is finite.
        targets: How many a training batch has.
    """

    activation_bytes: int
    has_unused_parameters: bool
    blown_up: float
    targets: float


@dataclass(frozen=True)
class Trainer:
    """Trains variants on one task.

    Several processes each take a share of every batch, and all get the same losses.
    """

    settings: Settings
    prepared: PreparedTask
    team: DistributedContext = field(default_factory=DistributedContext)

    @property
    def is_sharded(self) -> bool:
        return self.team.size > 1 and self.settings.parallel == "fsdp"

    def build(self, entry: Entry) -> nn.Module:
        choice, device = self.prepared.choices[entry.variant], self.settings.device
        model = self.prepared.build(choice, Size(entry.blocks, entry.width), entry.seed)
        if self.team.size == 1:
            return model.to(device)
        return parallel.placed(model, device, sharded=self.is_sharded)

    def optimizer_plan(self, variant: str) -> optimizers.OptimizerPlan:
        optimizer = self.prepared.choices[variant].optimizer
        return optimizers.OptimizerPlan(optimizer, self.settings, self.prepared)

    def training_batches(self, seed: int, skip: int = 0) -> Iterator[Any]:
        batches = self.prepared.data.training_batches(self.settings.batch_size, seed, skip)
        return (to_device(batch, self.settings.device) for batch in batches)

    def share(self, batch: Any) -> Any:
        """Return this process's samples. A batch that cannot be shared evenly goes to all whole."""
        rows, rest = divmod(count_rows(batch), self.team.size)
        if self.team.size == 1 or rest or not self.prepared.is_separable:
            return batch
        return take_rows(batch, slice(self.team.rank * rows, (self.team.rank + 1) * rows))

    def call(self, model: nn.Module, batch: Any) -> Example:
        return self.prepared.task.call(own_model(model), batch)

    def forward(self, model: nn.Module, batch: Any, call: Example) -> tuple[Any, Tensor]:
        """Return the output and the loss."""
        with contextlib.ExitStack() as stack:
            if (dtype := getattr(torch, self.settings.precision)) != torch.float32:
                stack.enter_context(torch.autocast(torch.device(self.settings.device).type, dtype))
            has_more = len(call.args) + len(call.kwargs) > 1
            if has_more and (mask := call.padding(own_model(model))) is not None:
                stack.enter_context(token_mask(model, mask))
            output = model(*call.args, **call.kwargs)
            return output, self.prepared.task.loss(output, batch)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Return this process's loss. The mean over the processes is the whole batch's."""
        own = self.share(batch)
        if self.team.size > 1:
            set_gathering(model, own is not batch)
        call, weigh = self.call(model, own), self.prepared.task.weight
        loss = self.forward(model, own, call)[1]
        if own is batch:
            return loss
        fraction = weigh(own, call) / max(weigh(batch, call), 1)  # shares differ in their padding
        return loss * (fraction * self.team.size) if fraction else loss.nan_to_num() * 0

    def evaluation_batch(self, model: nn.Module) -> int:
        """A layer that mixes samples may do so in eval, and gets the batches of one process."""
        ways = 1 if mixing_layers(model) else self.team.size
        if self.settings.tokenizer:  # its logits take most of the memory, so no more than a step's
            return self.settings.batch_size // ways
        return max(2 * self.settings.batch_size // ways, _EVALUATION_BATCH)

    def evaluate(self, model: nn.Module, split: str) -> Score:
        """Score a split, whose batches the processes take in turn."""
        task, team, totals = self.prepared.task, self.team, [0.0, 0.0, 0.0]
        rows, most = self.evaluation_batch(model), self.settings.eval_tokens
        batches = self.prepared.data.held_out(split, rows, most)
        with evaluating(model):
            while turn := list(itertools.islice(batches, team.size)):
                # A process with no batch left repeats one, as the others need its shards.
                batch = to_device(turn[team.rank % len(turn)], self.settings.device)
                call = self.call(model, batch)
                output, loss = self.forward(model, batch, call)
                if team.rank < len(turn) and (weight := task.weight(batch, call)):
                    metric = float(task.metric(output, batch)) if task.metric else math.nan
                    values = (loss.item(), metric, 1)
                    totals = [total + weight * v for total, v in zip(totals, values, strict=True)]
        total_loss, total_metric, count = team.sum(*totals)
        return Score(total_loss / count, total_metric / count)

    def start(self, entry: Entry, model: nn.Module, steps: int) -> tuple[State, Attachment]:
        optimizer = self.optimizer_plan(entry.variant).build(model, entry.learning_rate)
        kind = torch.device(self.settings.device).type
        scaler = torch.amp.GradScaler(kind, enabled=self.settings.precision == "float16")
        attachment = attach(model, optimizer, steps=steps, scaler=scaler)
        return State(entry, model, optimizer, scaler, History()), attachment

    def step(
        self, model: nn.Module, state: State, attachment: Attachment, batch: Any
    ) -> tuple[float, float]:
        """Update the model, and return the loss and the gradient's norm.

        In float16 an overflow makes the scaler skip the update. The batch is then taken again at
        the lower scale, or some variants would get fewer updates than others.
        """
        optimizer, scaler = state.optimizer, state.scaler
        while True:
            model.zero_grad()
            loss = self.loss(model, batch)
            scaler.scale(loss + attachment.auxiliary_loss()).backward()
            scaler.unscale_(optimizer)
            trained = [p for group in optimizer.param_groups for p in group["params"]]
            parameters = trained if self.prepared.task.optimizer else model.parameters()
            gradient_norm = gathered(nn.utils.clip_grad_norm_(parameters, self._clip)).item()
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
        steps, model = self.settings.steps, self.build(entry)
        # For any method that draws random numbers. On a whole batch all must draw the same ones.
        stream = 0 if mixing_layers(model) else self.team.rank
        torch.manual_seed(entry.seed + _SEEDS_PER_RANK * stream)
        state, attachment = self.start(entry, model, steps)
        own_schedule = self.prepared.task.schedule
        schedule = optimizers.Schedule(state.optimizer, steps, self._warmup(model), own_schedule)
        if checkpoints:
            checkpoints.restore(state)
        joined = model
        if self.team.size > 1 and not self.is_sharded:
            joined = parallel.replicated(model, has_unused=needs.has_unused_parameters)
        history = state.history
        signals = Signals(model, history.signal) if self._is_diagnosed(entry) else None
        validations = {-(-steps * k // _VALIDATIONS) for k in range(1, _VALIDATIONS + 1)}

        def update(step: int, batch: Any) -> tuple[float, float]:
            seed_python(entry.seed, f"step {step}")
            return self.step(joined, state, attachment, batch)

        for step, batch in self._batches(entry.seed, done=len(history.losses)):
            schedule.go_to(step)
            for length in self.settings.lengths[:-1]:
                if step == length + 1 - math.ceil(_COOL_DOWN_FRACTION * length):
                    history.shorter[length] = self._cool_down(state, update, step, length)
            start = time.perf_counter()
            loss, gradient_norm = update(step, batch)
            history.seconds.append(time.perf_counter() - start)
            history.losses.append(loss)
            history.gradient_norms.append(gradient_norm)
            on_step(step, loss)
            if not math.isfinite(loss):
                break
            if step in validations:
                history.validation[step] = self.evaluate(model, "validation")
                if signals:
                    sample = take_rows(batch, slice(self.evaluation_batch(model)))
                    call = self.call(model, sample if self.prepared.is_separable else batch)
                    signals.measure(step, call, max(1, gradient_norm / self._clip))
            if checkpoints and step < steps:
                checkpoints.save_if_due(state)
        return self._result(state, needs)

    @property
    def _clip(self) -> float:
        return self.prepared.task.max_grad_norm or math.inf

    def _warmup(self, model: nn.Module) -> int:
        settings, setup = self.settings, getattr(model, "setup", None)
        if settings.warmup is not None:
            return settings.warmup
        if isinstance(setup, Setup) and not setup.warms_up:
            return 0
        # The shortest length must reach the peak well before it cools down.
        return min(optimizers.default_warmup(settings.steps), -(-settings.lengths[0] // 2))

    def _is_diagnosed(self, entry: Entry) -> bool:
        """A diagnosis needs the whole model. It is slow, so after a search one seed must do."""
        settings = self.settings
        is_wanted = bool(settings.learning_rates) or entry.seed == min(1, settings.seeds - 1)
        is_largest = (entry.blocks, entry.width) == settings.sizes[-1]
        return is_wanted and is_largest and not self.is_sharded

    def _batches(self, seed: int, done: int) -> Iterator[tuple[int, Any]]:
        steps = range(done + 1, self.settings.steps + 1)
        return zip(steps, self.training_batches(seed, done), strict=False)

    def _cool_down(
        self, state: State, update: Callable[[int, Any], tuple[float, float]], first: int, last: int
    ) -> float:
        """Return the validation loss of a branch that ends at step ``last``, and undo the branch.

        It takes the run's own batches, while the learning rate falls linearly to a tenth.
        """
        steps, rates = range(first, last + 1), optimizers.learning_rates(state.optimizer)
        batches = self.training_batches(state.entry.seed, skip=first - 1)
        with rewound(state, self.settings.device):
            for step, batch in zip(steps, batches, strict=False):
                fall = (1 - optimizers.FINAL_FRACTION) * (step + 1 - first) / len(steps)
                optimizers.set_learning_rates(state.optimizer, rates, 1 - fall)
                if not math.isfinite(update(step, batch)[0]):
                    return math.nan
            return self.evaluate(state.model, "validation").loss

    def _result(self, state: State, needs: Needs) -> Run:
        entry, model, history = state.entry, state.model, state.history
        final = history.validation.get(self.settings.steps, Score(math.nan, math.nan))
        tune_loss = self.evaluate(model, "tune").loss if math.isfinite(final.loss) else math.nan
        # The tuning loss decides a blow-up: validation must not steer the choice of learning rate.
        diverged = not -math.inf < tune_loss <= needs.blown_up
        state_bytes = optimizer_bytes(state.optimizer)
        shorter = [
            Stage(steps=length, val_loss=storable(loss)[0])
            for length, loss in sorted(history.shorter.items())
        ]
        return Run(
            variant=entry.variant,
            seed=entry.seed,
            learning_rate=entry.learning_rate,
            blocks=entry.blocks,
            width=entry.width,
            val_loss=None if diverged else final.loss,
            tune_loss=None if diverged else tune_loss,
            val_accuracy=None if diverged else storable(final.metric)[0],
            shorter=[] if diverged else shorter,
            diverged=diverged,
            spikes=history.count_spikes(),
            steps=len(history.losses),
            tokens_per_second=needs.targets / statistics.median(history.seconds),
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            memory_bytes=needs.activation_bytes + model_bytes(model) + state_bytes,
            activation_bytes=needs.activation_bytes,
            optimizer_bytes=state_bytes,
            curves=history.curves(self.settings.steps),
        )
