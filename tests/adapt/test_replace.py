"""Moving a trained model to other norms, in a loop of one's own and in transformers' Trainer."""

import copy

import pytest
import tiny_models
import torch
import transformers
from support import assert_near
from support.rewrite import WIDTH, PreLN, ids, ready, snapshot
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit
from normkit.adapt import replace_gradually
from normkit.lab import GPT

TARGETS = [m.name for m in normkit.methods("token") if m.name not in ("layernorm", "prepbn")]


def train(model, steps, rate=1e-3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.SGD(normkit.param_groups(model.train()), lr=rate)
    with normkit.attach(model, optimizer) as attached:
        for _ in range(steps):
            optimizer.zero_grad()
            tokens = torch.randint(50, (4, 6), generator=generator)
            (model(tokens).square().mean() + attached.auxiliary_loss()).backward()
            optimizer.step()
    return model.eval()


@pytest.mark.slow
@pytest.mark.parametrize("to", TARGETS)
def test_any_method_starts_at_the_old_function_and_ends_alone(to, tmp_path):
    model, tokens = ready(PreLN()), ids()
    before = model(tokens)
    replacement = replace_gradually(model, to, [ids(8, 9), ids(8, 9)], steps=2)
    assert torch.equal(model(tokens), before)
    blended = train(model, 2)(tokens)
    replacement.finish()
    assert {site.kind for site in normkit.find(model)} == {to}
    assert_near(model(tokens), blended)
    normkit.save(model, tmp_path / "model")
    assert torch.equal(normkit.load(tmp_path / "model", PreLN()).eval()(tokens), model(tokens))


@pytest.mark.slow
@pytest.mark.parametrize("to", ["dyt", "eln", "bhyt", "unifiednorm", "repbn", "frozennorm"])
@pytest.mark.parametrize("size", [0.02, 40.0])
def test_calibration_holds_on_other_tokens_of_any_size(to, size):
    model = ready(nn.Sequential(nn.LayerNorm(256, bias=to != "bhyt")))
    x, other = size * torch.randn(2, 500, 256)
    replace_gradually(model, to, x, steps=1)
    assert (model[0].new(other) - model(other)).norm() < 0.1 * model(other).norm()


@pytest.mark.slow
def test_calibration_leaves_padding_out():
    model, tokens = tiny_models.build("gpt2"), torch.randint(30, (4, 6))
    mask = (torch.arange(6) < 4).expand(4, 6).long()
    twin = copy.deepcopy(model)
    replace_gradually(model, "frozennorm", {"input_ids": tokens, "attention_mask": mask}, steps=1)
    replace_gradually(twin, "frozennorm", tokens[:, :4], steps=1)
    assert_near(model.transformer.ln_f.deviation, twin.transformer.ln_f.deviation)


def test_together_is_prepbns_schedule():
    prepbn = normkit.create("prepbn", WIDTH, warmup_steps=2, decay_steps=4)
    model = nn.Sequential(nn.LayerNorm(WIDTH))
    replace_gradually(model, "repbn", torch.randn(9, WIDTH), steps=4, delay=2)
    model[0].new.reset_parameters()
    normkit.attach(model, optimizer := torch.optim.SGD(model.parameters()))
    for x in torch.randn(8, 9, WIDTH):
        assert_near(model(x), prepbn(x))
        optimizer.step()


@pytest.mark.slow
def test_removal_takes_the_papers_order_unless_told_otherwise():
    def order(**options):
        removal = replace_gradually(GPT(blocks=2), "frozennorm", ids(), steps=5, **options)
        return [
            name.removeprefix("blocks.").removesuffix("_norm").removesuffix(".norm")
            for name in removal.changes.changed
        ]

    assert order() == ["0.mlp", "1.mlp", "0.attention", "1.attention", "final"]
    assert order(order=["final_norm", "blocks.1"])[:3] == ["final", "1.attention", "1.mlp"]


def test_a_scale_is_tracked_until_its_turn_and_then_frozen():
    model, batches = ready(nn.Sequential(nn.LayerNorm(WIDTH))).train(), torch.randn(6, 9, WIDTH)
    replace_gradually(model, "frozennorm", batches[0], steps=1, delay=2, auxiliary_weight=0)
    normkit.attach(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.01))
    sizes = (batches.var(-1, correction=0) + 1e-5).sqrt().mean(-1)
    expected = sizes[0]
    for step, x in enumerate(batches[1:], 1):
        optimizer.zero_grad()
        checkpoint(model, step * x, use_reentrant=False).sin().sum().backward()
        optimizer.step()
        expected = 0.9 * expected + 0.1 * step * sizes[step] if step <= 3 else expected
        assert model[0].new.deviation.item() == pytest.approx(expected.item(), rel=1e-5)
        assert torch.equal(model[0].new.weight, model[0].old.weight) == (step <= 3)


def test_frozennorm_is_layernorm_for_tokens_of_that_deviation():
    theirs = ready(nn.LayerNorm(WIDTH, eps=0.0))
    ours = normkit.create("frozennorm", WIDTH, deviation_init=3.0)
    ours.load_state_dict(theirs.state_dict(), strict=False)
    x = 3 * nn.functional.layer_norm(torch.randn(5, WIDTH), [WIDTH], eps=0) + torch.randn(5, 1)
    assert_near(ours(x), theirs(x))


def test_the_auxiliary_loss_is_the_papers_without_padding():
    model, x = nn.Sequential(nn.LayerNorm(WIDTH)), torch.randn(2, 4, WIDTH, requires_grad=True)
    replace_gradually(model, "frozennorm", x, steps=9)
    attached = normkit.attach(model, torch.optim.SGD(model.parameters()))
    mask = torch.tensor([[1, 1, 1, 0], [0, 1, 1, 1]]).bool()
    with normkit.token_mask(model, mask):
        model(x)
    sizes = (x.var(-1, correction=0) + 1e-5).sqrt()[mask].view(2, 3)
    expected = 0.1 * (sizes - sizes[:, 1:].mean().detach()).square().mean()
    copy.deepcopy(model)  # the pending term does not stand in a copy's way
    loss = attached.auxiliary_loss()
    assert_near(
        [loss, *torch.autograd.grad(loss, x)], [expected, *torch.autograd.grad(expected, x)]
    )
    assert attached.auxiliary_loss() == 0


@pytest.mark.parametrize("to", ["frozennorm", "unifiednorm"])
def test_a_run_resumes_from_its_state_dict(to):
    original = ready(PreLN())
    model, resumed = copy.deepcopy(original), copy.deepcopy(original)
    for one in (model, resumed):
        replace_gradually(one, to, ids(4, 9), steps=6)
    resumed.load_state_dict(train(model, 3).state_dict())
    torch.testing.assert_close(
        train(resumed, 4).state_dict(), train(model, 4).state_dict(), rtol=0, atol=0
    )


def test_a_replacement_that_was_undone_cannot_pass_for_finished():
    model = ready(PreLN())
    replacement = replace_gradually(model, "dyt", ids(), steps=1)
    train(model, 1)
    replacement.undo()
    with pytest.raises(normkit.NormkitError, match="was undone"):
        replacement.finish()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2"])
def test_removal_then_fold_leaves_no_norm_before_a_linear(name):
    model, (example, other) = tiny_models.build(name), torch.randint(30, (2, 3, 7))
    removal = replace_gradually(model, "frozennorm", example, steps=1)
    assert all(float(text.split()[-2][:-1]) < 50 for text in removal.changes.details.values())
    normkit.attach(model, optimizer := torch.optim.SGD(model.parameters()))
    optimizer.step()
    removal.finish()
    expected = model(other)[0]
    normkit.fold(model, example, keep_features=False)
    assert len(normkit.find(model)) == model.config.tie_word_embeddings  # a tied head keeps one
    assert_near(model(other)[0], expected, 1e-5)


def test_misuse_is_named_and_undo_restores(tmp_path):
    model = ready(PreLN())
    before, early = snapshot(model), torch.optim.SGD(model.parameters())
    for arguments, message in [
        ({"to": "batchnorm"}, "needs a token norm"),
        ({"to": "prepbn"}, "'repbn' instead"),
        ({"data": []}, "empty"),
        ({"data": [ids(), torch.randn(3)]}, "fails on the example"),
        ({"schedule": "in turn"}, "Did you mean 'in_turn'"),
        ({"steps": 0}, "whole number"),
        ({"where": "head"}, "no norm that can be replaced"),
        ({"alpha_init": "steep"}, "alpha_init"),
    ]:
        with pytest.raises(normkit.NormkitError, match=message):
            replace_gradually(model, **{"to": "dyt", "data": ids(), "steps": 3} | arguments)
    replacement = replace_gradually(model, "dyt", ids(), steps=3)
    for call, message in [
        (lambda: copy.deepcopy(model).train()(ids()), "normkit.attach"),
        (lambda: normkit.attach(model, early), "not the new ones"),
        (replacement.finish, "0 of its 3 steps"),
        (lambda: normkit.save(model, tmp_path / "model"), r"finish\(\)"),
    ]:
        with pytest.raises(normkit.NormkitError, match=message):
            call()
    assert all(
        "finish()" in why
        for why in normkit.fold(model, ids(), keep_features=False).skipped.values()
    )
    replacement.changes.undo()
    assert snapshot(model) == before


def test_attaching_twice_counts_each_step_once():
    model = ready(PreLN())
    replacement = replace_gradually(model, "dyt", ids(), steps=4)
    optimizer = torch.optim.SGD(model.parameters())
    normkit.attach(model, optimizer), normkit.attach(model, optimizer)
    optimizer.step()
    assert replacement.progress == 0.25


@pytest.mark.slow
@pytest.mark.parametrize("to", ["frozennorm", "unifiednorm"])
def test_the_trainer_gives_what_a_loop_of_ones_own_does(to, tmp_path):
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(vocab_size=40, n_embd=WIDTH, n_layer=2, n_head=2, **dropouts)
    model = ready(transformers.GPT2LMHeadModel(config))
    tokens, mask = (
        torch.randint(40, (3, 6)),
        (torch.arange(6) < torch.tensor([[6], [3], [4]])).long(),
    )
    batch = {
        "input_ids": tokens,
        "attention_mask": mask,
        "labels": tokens.masked_fill(mask * mask.cumsum(1) <= 1, -100),
    }
    replacement = replace_gradually(model, to, batch, steps=3, auxiliary_weight=1.0)
    twin = copy.deepcopy(model).train()

    optimizer = torch.optim.SGD(twin.parameters(), lr=0.05)
    with normkit.attach(twin, optimizer, steps=4, accumulation=2) as attached:
        for _ in range(4):
            optimizer.zero_grad()
            for _ in range(2):
                with normkit.token_mask(twin, mask):
                    ((twin(**batch).loss + attached.auxiliary_loss()) / 2).backward()
            optimizer.step()

    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=4,
        save_steps=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        per_device_train_batch_size=1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_cpu=True,
        disable_tqdm=True,
    )
    transformers.Trainer(
        model,
        arguments,
        data_collator=lambda rows: dict(batch),
        train_dataset=[{}] * 8,
        optimizers=(torch.optim.SGD(model.parameters(), lr=0.05), None),
        callbacks=[normkit.trainer_callback()],
    ).train()
    assert replacement.progress == 1
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)
