"""The attentions in tiny transformers models, and the QK norms against that library's."""

import pytest
import torch
import transformers
from support import assert_near, randomized, run_python

import normkit
from normkit import NormkitError
from normkit.attention import MultiHeadAttention, register_with_transformers, rotary_tables
from normkit.attention.call import Call

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "eos_token_id": None,
}
DROP_INS = [method.name for method in normkit.methods("attention") if "drop_in" in method.traits]
IDS = torch.tensor([[0, 0, 0, 5, 9, 2, 7], [3, 8, 1, 4, 4, 6, 2]])


def decoder(kind, implementation, **settings):
    config = transformers.AutoConfig.for_model(
        kind, **SIZES, num_key_value_heads=2, head_dim=8, **settings
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=implementation
    )
    return model.double().eval()


def generate(model, ids, **options):
    done = model.generate(
        ids,
        attention_mask=(ids != 0).long(),
        max_new_tokens=3,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(done.logits, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", DROP_INS)
def test_generation_is_the_same_with_padding_and_with_any_cache(name):
    options = {"query_std": 1.0, "key_std": 1.0} if name == "log_normal" else {}
    model = decoder("llama", register_with_transformers(name, **options))
    expected = generate(model, IDS, use_cache=False)
    assert_near(generate(model, IDS), expected)
    assert_near(generate(model, IDS[1:], cache_implementation="static"), expected[1:])
    unpadded = generate(model, IDS[:1, 3:])
    assert_near(unpadded, expected[:1])
    model.set_attn_implementation("sdpa")
    assert torch.allclose(generate(model, IDS[:1, 3:]), unpadded, atol=1e-5) == (name == "softmax")


def test_a_sliding_window_and_the_models_scale_are_obeyed():
    settings = {"sliding_window": 3, "query_pre_attn_scalar": 2, "attn_logit_softcapping": None}
    model = decoder("gemma2", "eager", **settings).float()
    expected = generate(model, IDS)
    model.set_attn_implementation(register_with_transformers("softmax"))
    assert_near(generate(model, IDS), expected)


def test_a_padded_batch_takes_the_linear_form(monkeypatch):
    monkeypatch.delattr(Call, "quadratic")
    name = register_with_transformers("nala")
    encoder = transformers.BertModel(transformers.BertConfig(**SIZES, attn_implementation=name))
    ids = IDS.flip(1)
    for model in (encoder.double().eval(), decoder("llama", name)):
        assert_near(model(ids, attention_mask=ids != 0)[0][:1, :4], model(ids[:1, :4])[0], 1e-6)
    assert not torch.allclose(encoder(ids[1:, :4])[0], encoder(ids[1:])[0][:, :4])


@pytest.mark.parametrize(("kind", "qk_norm"), [("qwen3", "head"), ("olmo2", "full")])
def test_qk_norms_equal_the_librarys(kind, qk_norm):
    model = randomized(decoder(kind, "sdpa")).float().model
    theirs, x = model.layers[0].self_attn, torch.randn(2, 7, 32) / 100  # small, so eps counts
    ours = MultiHeadAttention(32, 4, num_kv_heads=2, is_causal=True, qk_norm=qk_norm, bias=False)
    weights = {
        "qkv.weight": torch.cat([p.weight for p in (theirs.q_proj, theirs.k_proj, theirs.v_proj)]),
        "qk_norm.query.weight": theirs.q_norm.weight,
        "qk_norm.key.weight": theirs.k_norm.weight,
        "output.weight": theirs.o_proj.weight,
    }
    ours.load_state_dict(weights)
    expected, _ = theirs(x, model.rotary_emb(x, torch.arange(7)[None]), None)
    assert_near(ours(x, rotation=rotary_tables(7, 8, x)), expected)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("regla", {}, "queries, keys and values alone"),
        ("soft", {}, "queries, keys and values alone"),
        ("relation", {}, "queries, keys and values alone"),
        ("log_normal", {}, "pass query_std and key_std"),
        ("transnormer", {"slopes": torch.ones(4)}, "'slopes'"),
        ("relu", {"gamma": torch.ones(4)}, "plain value"),
    ],
)
def test_what_does_not_fit_is_refused(name, options, message):
    with pytest.raises(NormkitError, match=message):
        register_with_transformers(name, **options)


def test_what_only_a_softmax_can_do_is_refused():
    name = register_with_transformers("nala")
    with pytest.raises(NormkitError, match="caps its scores"):
        decoder("gemma2", name)(IDS)
    with pytest.raises(NormkitError, match="attention dropout"):
        decoder("llama", name, attention_dropout=0.1).train()(IDS)


def small(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def test_a_decoder_that_does_not_say_is_causal_stays_causal():
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 32}
    model, ids = small("bigbird_pegasus", **sizes, init_std=0.2), IDS[1:]
    expected = model(ids).logits
    model.set_attn_implementation(register_with_transformers("softmax"))
    assert_near(model(ids).logits, expected)
    model.set_attn_implementation(register_with_transformers("nala"))
    assert_near(model(ids).logits[:, :4], model(ids[:, :4]).logits)
    assert not torch.allclose(model(ids).logits, expected, atol=1e-3)


def test_an_additive_mask_from_the_user_is_obeyed():
    model, mask = decoder("llama", "eager"), torch.full((1, 1, 7, 7), -torch.inf).triu(3).double()
    expected = model(IDS, attention_mask=mask).logits
    model.set_attn_implementation(register_with_transformers("softmax"))
    assert_near(model(IDS, attention_mask=mask).logits, expected, 1e-6)


VISION = {"vision_config": {**SIZES, "image_size": 16}}


@pytest.mark.parametrize(("kind", "settings"), [("bloom", {}), ("mamba", {}), ("git", VISION)])
def test_a_model_that_would_ignore_the_attention_raises(kind, settings):
    name, model = register_with_transformers("nala"), small(kind, **settings)
    before = model.config._attn_implementation
    with pytest.raises(NormkitError, match="does not call transformers' attention interface"):
        model.set_attn_implementation(name)
    assert model.config._attn_implementation == before
    model.set_attn_implementation("eager")  # transformers' own names pass


@pytest.mark.parametrize("kind", ["bloom", "mamba"])
def test_so_does_one_that_is_built_with_it(kind):
    name, config = register_with_transformers("nala"), small(kind).config
    with pytest.raises(NormkitError, match="does not call transformers' attention interface"):
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation=name)


def test_the_part_of_a_model_that_fits_can_be_named():
    name, model = register_with_transformers("nala"), small("git", **VISION)
    model.set_attn_implementation({"vision_config": name})
    assert model.config.vision_config._attn_implementation == name


@pytest.mark.slow
def test_the_first_request_of_a_process_is_checked_too():
    source = """
        import normkit, transformers
        model = transformers.BloomModel(transformers.BloomConfig(vocab_size=8, hidden_size=8))
        try:
            model.set_attn_implementation(normkit.attention.register_with_transformers("nala"))
        except normkit.OptionError as error:
            print(error)
    """
    assert "attention interface" in run_python(source)
