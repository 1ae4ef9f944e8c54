"""Telling one batch from several, and what of a batch the model gets."""

import pytest
import torch
import transformers
from torch import nn

import normkit
from normkit._model import batches as module
from normkit._model.batches import as_batches, examples, joined
from normkit._model.inputs import Example


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(50, 4), nn.BatchNorm1d(4)

    def forward(self, ids, attention_mask=None):
        return self.norm(self.table(ids).mT)


class Pair(nn.Module):
    def forward(self, a, b):
        return a + b


class Conditioned(nn.Module):
    def forward(self, x, condition=None, flag=False):
        return x if condition is None else x + condition


def ids(length=6):
    return torch.randint(2, 50, (3, length))


def padding():
    return (torch.arange(6) < torch.tensor([[6], [2], [4]])).long()


def shifted():
    tokens = ids(7)
    return [tokens[:, :-1], tokens[:, 1:]]


def rows(count=5, width=4):
    return torch.randn(count, width)


@pytest.mark.parametrize(
    ("model", "data", "count"),
    [
        (Text(), lambda: [ids(), ids()], 2),
        (Text(), lambda: [ids(6), ids(9)], 2),
        (Text(), lambda: [ids(), torch.tensor([0, 1, 1])], 1),
        (Text(), lambda: [ids(), padding()], 1),
        (Text(), lambda: (ids(), padding()), 1),
        (Text(), lambda: [ids(), padding(), torch.tensor([0, 1, 1])], 1),
        (Text(), lambda: [ids(), padding(), ids()], 1),
        (Text(), shifted, 1),
        (Text(), lambda: [ids(), ids().masked_fill(padding() == 0, -100)], 1),
        (nn.Upsample(scale_factor=2), lambda: [torch.rand(2, 3, 4, 4), torch.rand(2, 3, 8, 8)], 1),
        (nn.Upsample(scale_factor=2), lambda: [torch.rand(2, 3, 4, 4), torch.rand(2, 3, 6, 6)], 2),
        (Text(), lambda: [{"ids": ids()}, {"ids": ids(), "attention_mask": padding()}], 2),
        (Text(), lambda: [ids(), {"ids": ids()}], 2),
        (Pair(), lambda: (rows(), rows()), 1),
        (Pair(), lambda: [rows(), rows(), rows()], 1),
        (Pair(), lambda: [(rows(), rows()), (rows(), rows())], 2),
        (Conditioned(), lambda: (rows(), rows()), 1),
        (Conditioned(), lambda: (rows(5), rows(3)), 2),
        (Conditioned(), lambda: rows(8).chunk(2), 2),
        (nn.Linear(4, 2), lambda: (rows(), rows(5, 2)), 1),
        (nn.Linear(4, 2), lambda: (rows(), rows(), rows()), 3),
        (nn.Linear(4, 2), lambda: [rows(), rows(), rows(5, 3)], 3),  # and the last will fail
    ],
)
def test_evidence_tells_one_batch_from_several(model, data, count):
    assert len(as_batches(model, data())) == count


@pytest.mark.slow
@pytest.mark.parametrize("kind", [list, tuple])
def test_a_loss_that_reads_a_target_shows_that_there_is_one(kind):
    model, (x, y) = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), (rows(), rows())
    diagnosis = normkit.diagnose(model, kind([x, y]), loss=lambda out, b: (out * b[1]).sum())
    gradients = torch.autograd.grad((model(x) * y).sum(), list(model.parameters()))
    assert diagnosis.batches == 1
    assert diagnosis.gradient_norm == pytest.approx(nn.utils.get_total_norm(gradients).item())
    assert normkit.diagnose(model, [x, y], loss=lambda out, b: out.sum()).batches == 2


def test_a_target_is_never_passed_as_a_mask():
    tags = torch.tensor([[0, 1, 0, 0, 1, 0]] * 3)
    assert len(Example.of(Text(), [ids(), tags]).args) == 1
    assert len(Example.of(Text(), [ids(), padding(), tags]).args) == 2


def test_a_misspelt_key_is_not_taken_for_a_target():
    with pytest.raises(normkit.NormkitError, match="atention_mask"):
        normkit.find(Text(), {"ids": ids(), "atention_mask": padding()})


@pytest.mark.parametrize(
    "form", [lambda x, m: [x, m], lambda x, m: (x, m), lambda x, m: {"ids": x, "attention_mask": m}]
)
def test_padding_stays_out_of_statistics_however_its_mask_comes(form):
    model, x = Text(), ids()
    normkit.adapt.adabn(model, form(x, padding()))
    torch.testing.assert_close(model.norm.running_mean, model.table(x)[padding() == 1].mean(0))


def test_a_list_gives_some_examples_of_each_structure_and_a_stream_gives_one():
    calls = [*({"x": rows()} for _ in range(10)), {"x": rows(), "flag": True}]
    assert [len(call.kwargs) for call in examples(Conditioned(), calls)] == [1] * 8 + [2]
    assert len(examples(Conditioned(), iter(rows, None))) == 1


def test_batches_that_cannot_be_joined_are_refused(monkeypatch):
    with pytest.raises(normkit.NormkitError, match="Pad them"):
        joined(Text(), [ids(6), ids(9)])
    monkeypatch.setattr(module, "MAX_JOINED_BYTES", 1000)
    with pytest.raises(normkit.NormkitError, match="a few of them"):
        joined(Text(), iter(ids, None))


def language_model(name):
    sizes = {"vocab_size": 50, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    kind = getattr(transformers, name)
    return kind(kind.config_class(decoder_start_token_id=0, **sizes)).eval()


@pytest.mark.parametrize(
    "name", ["GPT2LMHeadModel", "BertForMaskedLM", "T5ForConditionalGeneration"]
)
def test_a_loaders_mask_and_labels_reach_the_arguments_of_those_names(name):
    model, x, mask, labels = language_model(name), ids(), padding(), ids()
    expected = model(x, attention_mask=mask, labels=labels)
    call = Example.of(model, [x, mask, labels], targets=True)
    assert torch.equal(call.run(model)[0], expected.loss)
    collated = (x, mask, labels.masked_fill(mask == 0, -100))
    assert torch.equal(Example.of(model, collated, targets=True).kwargs["labels"], collated[2])
    for batch in ([x, mask, labels], [x, torch.zeros_like(x), mask, labels]):
        call = Example.of(model, batch)
        assert torch.equal(call.padding(model), mask.bool())
        assert torch.equal(model(*call.args, **call.kwargs).logits, expected.logits)


def test_a_causal_mask_does_not_stand_in_for_the_padding_of_a_square_batch():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1)
    padded, causal = padding().repeat(2, 1) == 0, torch.ones(6, 6).triu(1).bool()
    batch = {"src": torch.randn(6, 6, 4), "src_key_padding_mask": padded, "mask": causal}
    assert torch.equal(Example.of(model, batch).padding(model), ~padded)


@pytest.mark.slow
def test_the_arguments_of_a_peft_model_are_those_of_its_base():
    import peft

    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(language_model("GPT2LMHeadModel"), config)
    assert torch.equal(Example.of(model, [ids(), padding(), ids()]).padding(model), padding() == 1)
