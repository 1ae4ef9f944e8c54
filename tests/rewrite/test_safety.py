"""What all rewrites promise: all or nothing, undo, and no trace beyond the change."""

import copy
import functools
import gc
import pickle
import weakref

import accelerate
import peft
import pytest
import tiny_models
import torch
import torch.distributed as dist
from support import assert_near
from support.rewrite import PreLN, Wired, ids, ready, snapshot
from torch import nn
from torch.distributed.fsdp import fully_shard

import normkit
from normkit import NormkitError
from normkit.rewrite import edits

REWRITES = {
    "accelerate": normkit.accelerate,
    "swap": lambda model, example, **options: normkit.swap(model, "layernorm", example, **options),
    "fold": functools.partial(normkit.fold, keep_features=False),
    "to_rmsnorm": normkit.to_rmsnorm,
    "training form": functools.partial(normkit.to_rmsnorm, form="training"),
    "compressed": functools.partial(normkit.to_rmsnorm, form="compressed"),
}
each_rewrite = pytest.mark.parametrize("rewrite", REWRITES.values(), ids=list(REWRITES))
main_rewrites = pytest.mark.parametrize(
    "rewrite", list(REWRITES.values())[:4], ids=list(REWRITES)[:4]
)


@pytest.mark.slow
@each_rewrite
def test_undo_restores_everything_and_a_second_rewrite_is_harmless(rewrite):
    model, example = ready(PreLN(bias=False)).train(), ids()
    before, state = snapshot(model), torch.get_rng_state()
    changes = rewrite(model, example)
    assert len(changes.changed) == 4
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), state)
    after = snapshot(model)
    assert rewrite(model, example).changed == []
    assert snapshot(model) == after
    for _ in range(2):
        changes.undo()
        assert snapshot(model) == before


@pytest.mark.slow
@main_rewrites
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_result_copies_compiles_exports_and_trains(rewrite, mode):
    model, example = ready(PreLN(bias=False)), ids()
    expected = model(example)
    with mode():
        assert rewrite(model, {"ids": example.clone()}).changed
    torch.compiler.reset()
    twins = [
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        torch.compile(model, fullgraph=True, backend="eager"),
        torch.export.export(model, (example,)).module(),
    ]
    assert_near([twin(example) for twin in twins], [expected] * 4, 1e-5)
    assert repr(twins[0]) == repr(model)
    model(example).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@each_rewrite
def test_a_failing_example_changes_nothing(rewrite):
    model = ready(PreLN())
    before = snapshot(model)
    with pytest.raises(NormkitError, match="fails on the example"):
        rewrite(model, torch.randn(2, 5))
    with pytest.raises(NormkitError, match=r"Did you mean 'blocks\.0'"):
        rewrite(model, ids(), where="block.0")
    assert snapshot(model) == before


@each_rewrite
def test_an_interrupt_half_way_changes_nothing(rewrite, monkeypatch):
    model, real, count = ready(PreLN(bias=False)), edits._note, iter(range(3))
    before = snapshot(model)

    def interrupted(*arguments, **options):
        if next(count) == 2:
            raise KeyboardInterrupt
        real(*arguments, **options)

    monkeypatch.setattr(edits, "_note", interrupted)
    with pytest.raises(KeyboardInterrupt):
        rewrite(model, ids())
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("rewrite", "wiring", "message"),
    [
        ("fold", lambda m, x: m.a(h := m.norm(x)) * h.tolist()[0][0], "moved the example's output"),
        ("swap", lambda m, x: m.a(x) if isinstance(m.norm, nn.LayerNorm) else 1 / 0, "where="),
        ("fold", lambda m, x: m.a(m.norm(x)) * torch.nan, "NaN"),
        ("fold", lambda m, x: m.a(m.norm(x)).sum().item(), "returns no tensor"),
    ],
)
def test_the_check_on_the_example_rolls_back(rewrite, wiring, message):
    model = ready(Wired(wiring, norm=nn.LayerNorm(6), a=nn.Linear(6, 6)))
    before = snapshot(model)
    with pytest.raises(NormkitError, match=message):
        REWRITES[rewrite](model, torch.randn(2, 6))
    assert snapshot(model) == before


def test_rewrites_stack_and_are_undone_last_first():
    model, other = ready(PreLN()), ids(3, 7)
    expected, before = model(other), snapshot(model)
    stack = [REWRITES[name](model, ids()) for name in ("accelerate", "to_rmsnorm", "fold")]
    assert_near(model(other), expected, 1e-5)
    with pytest.raises(NormkitError, match="later one first"):
        stack[0].undo()
    for changes in reversed(stack):
        changes.undo()
    assert snapshot(model) == before


def test_the_originals_are_freed_with_the_changes():
    model = ready(PreLN())
    storage = weakref.ref(model.head.weight.untyped_storage())
    gc.disable()
    try:
        changes = normkit.fold(model, ids(), keep_features=False)
        assert storage() is not None
        del changes
        assert storage() is None
    finally:
        gc.enable()


@main_rewrites
def test_an_offloaded_model_is_skipped(rewrite):
    model, example = ready(PreLN()), ids()
    expected = model(example)
    accelerate.cpu_offload(model, "cpu")
    changes = rewrite(model, example)
    assert len(changes.skipped) == 4
    assert all("offloaded" in reason for reason in changes.skipped.values())
    assert torch.equal(model(example), expected)


@main_rewrites
def test_a_sharded_model_is_skipped(rewrite):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = fully_shard(ready(PreLN()))
        changes = rewrite(model, ids())
    finally:
        dist.destroy_process_group()
    assert len(changes.skipped) == 4
    assert all("sharded" in reason for reason in changes.skipped.values())


def test_weights_that_zero_3_has_emptied_are_not_taken_for_a_width():
    model = nn.Sequential(nn.RMSNorm(8))
    model[0].weight.data = torch.empty(0)
    assert "ZeRO-3" in normkit.swap(model, "dyt").skipped["0"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rewrite", [normkit.fold, normkit.to_rmsnorm])
def test_quantized_neighbours_are_left_alone(rewrite):
    model, example = torch.ao.quantization.quantize_dynamic(ready(PreLN())), ids()
    expected = model(example)
    assert rewrite(model, example).changed == []
    assert torch.equal(model(example), expected)


@pytest.mark.slow
@main_rewrites
@pytest.mark.filterwarnings("ignore")
def test_a_peft_model_is_equal_with_its_adapter_on_and_off(rewrite):
    config = peft.LoraConfig(target_modules=["c_attn", "c_proj"], modules_to_save=["ln_2"])
    model, other = ready(peft.get_peft_model(tiny_models.build("gpt2"), config)), ids(3, 7)

    def both():
        with model.disable_adapter():
            without = model(other).logits
        return [model(other).logits, without]

    expected = both()
    changes = rewrite(model, ids())
    assert changes.changed or changes.skipped
    assert_near(both(), expected, 1e-5)
    assert_near(copy.deepcopy(model).merge_and_unload()(other).logits, expected[0], 1e-5)
    if rewrite is normkit.accelerate:
        assert len(changes.changed) == 3 * 3 + 1  # both copies of each wrapped norm


def test_undo_brings_a_norm_back_in_the_models_present_mode_and_type():
    model, x = ready(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))), torch.randn(3, 4)
    expected = model(x)
    changes = normkit.swap(model.train(), "dyt")
    model.eval().double()
    changes.undo()
    assert_near(model(x.double()), expected, 1e-6)


def test_the_order_of_undoing_holds_between_a_part_and_the_whole():
    model = ready(PreLN())
    part = normkit.swap(model.blocks[0], "layernorm")
    normkit.fold(model, ids())
    with pytest.raises(NormkitError, match="later one first"):
        part.undo()
