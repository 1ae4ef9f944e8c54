"""``attach`` under a loss scaler, and as a callback in Lightning."""

import copy
import pickle

import pytest
import pytorch_lightning
import torch
from support.trainers import Lit, lightning_trainer
from torch import nn

import normkit


class Net(nn.Module):
    """It needs all of ``attach``: a schedule, a mask, an auxiliary loss and a call after steps."""

    def __init__(self):
        super().__init__()
        self.attention = normkit.create("relu", 8, regularizer=0.5)
        self.norm, self.head = normkit.create("powernorm", 8), nn.Linear(8, 2)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x, attention_mask):
        return self.head(self.norm(self.attention(x)))[attention_mask]

    def after_step(self):
        self.steps += 1


def batches(count):
    mask = torch.arange(5) < torch.tensor([[5], [2]])
    return [{"x": torch.randn(2, 5, 8), "attention_mask": mask} for _ in range(count)]


def trained_by_hand(net, data):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
    with normkit.attach(net, optimizer, steps=len(data) // 2, accumulation=2) as attached:
        for index, batch in enumerate(data):
            with normkit.token_mask(net, batch["attention_mask"]):
                ((net(**batch).square().mean() + attached.auxiliary_loss()) / 2).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
    return net


def loader(data):
    return torch.utils.data.DataLoader(data, batch_size=None)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_does_not_count(fused):
    net, scaler = Net(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.AdamW(net.parameters(), fused=fused)
    normkit.attach(net, optimizer, scaler=scaler)
    for factor in (1, torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(factor * net(**batches(1)[0]).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert net.steps == 2


@pytest.mark.slow
@pytest.mark.parametrize(("loss_scale", "fused"), [(None, False), (256, False), (256, True)])
def test_lightning_trains_as_a_loop_by_hand_does(loss_scale, fused):
    net, data = Net(), batches(20)
    expected = trained_by_hand(copy.deepcopy(net), data)
    callback = pickle.loads(pickle.dumps(normkit.trainer_callback()))  # as ddp_spawn does
    lightning_trainer(
        max_epochs=1, accumulate_grad_batches=2, loss_scale=loss_scale, callbacks=[callback]
    ).fit(Lit(net, fused), loader(data))
    assert (net.steps, net.norm.warmup_steps) == (10, 2)
    torch.testing.assert_close(net.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5)
    assert not net._forward_pre_hooks


@pytest.mark.slow
def test_a_lightning_run_resumes(tmp_path):
    net, data = Net(), batches(4)
    expected = trained_by_hand(copy.deepcopy(net), data * 2)
    options = {"max_epochs": 2, "accumulate_grad_batches": 2}
    first = lightning_trainer(**options, callbacks=[normkit.trainer_callback()])
    model = Lit(net)
    model.on_train_epoch_end = lambda: setattr(first, "should_stop", True)
    first.fit(model, loader(data))
    first.save_checkpoint(tmp_path / "run.ckpt")
    second, model = lightning_trainer(**options, callbacks=[normkit.trainer_callback()]), Lit(Net())
    second.fit(model, loader(data), ckpt_path=tmp_path / "run.ckpt")
    torch.testing.assert_close(model.net.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_under_lightnings_other_name_with_no_set_end():
    class Other(pytorch_lightning.LightningModule):
        def training_step(self, batch, index):
            self.trainer.should_stop = index == 2
            return self.net(**batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    model = Other()
    model.net = Net()
    callbacks = [normkit.trainer_callback()]
    lightning_trainer(pytorch_lightning, max_epochs=-1, callbacks=callbacks).fit(
        model, loader(batches(5))
    )
    assert model.net.steps == 3
