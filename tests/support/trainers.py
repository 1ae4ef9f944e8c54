"""A small Lightning run, with the library's noise turned off."""

import lightning
import torch


class Lit(lightning.LightningModule):
    """Trains ``net`` on batches of keyword arguments. Like many, it has no ``forward``."""

    def __init__(self, net, fused=False):
        super().__init__()
        self.net, self.fused = net, fused

    def training_step(self, batch, index):
        return self.net(**batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, fused=self.fused)


def lightning_trainer(library=lightning, *, loss_scale=None, **options):
    if loss_scale:
        scaler = torch.amp.GradScaler("cpu", init_scale=loss_scale)
        precision = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        # The scaler alone, so that the run can be compared with one in float32.
        precision.autocast_context_manager = lambda: torch.autocast("cpu", enabled=False)
        options["plugins"] = [precision]
    quiet = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "logger"], False)
    return library.Trainer(accelerator="cpu", enable_model_summary=False, **quiet | options)
