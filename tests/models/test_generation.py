"""`model.generate`."""

import numpy as np
import pytest

import nbflow as nf
from nbflow.runtime import subgraph
from nbflow.runtime.session import Session
from tests.models.hub_models import MASK, TOKENS, their_text, written


def small(**settings):
    config = {"vocab_size": 6, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 150}
    model = nf.models.GPT2(nf.models.GPT2Config(**config | settings))
    model.tokens.weight = nf.variable(model.tokens.weight.initial * 15)
    return model


@pytest.fixture
def reference():
    return nf.Session("reference")


@pytest.mark.parametrize("architecture", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_greedy_text_is_that_of_transformers(reference, tmp_path, architecture):
    theirs, ours = written(tmp_path, architecture), nf.models.load(tmp_path)
    long, left = np.tile(TOKENS, 9), MASK[:, ::-1].copy()
    for tokens, mask, steps in (long, None, 7), (TOKENS, left, 12), (TOKENS[:, :1], None, 3):
        got = ours.generate(tokens, steps, mask=mask, session=reference)
        np.testing.assert_array_equal(got, their_text(theirs, tokens, steps, mask))


def test_the_cache_gives_what_reading_the_whole_text_gives(session):
    model = nf.models.Llama(nf.models.LlamaConfig(20, 8, 8, 1, 2, num_key_value_heads=1))
    session.write({v: v.initial * 20 for v in model.variables().values() if v.ndim == 2})
    text = model.generate([[1, 2, 3], [4, 5, 6]], 10, session=session)
    np.testing.assert_array_equal(session.run(model(text[:, :-1]))[:, 2:].argmax(2), text[:, 3:])
    assert len(np.unique(text[:, 3:])) > 3


def test_steps_are_built_once_until_the_model_changes(reference, monkeypatch):
    compiled, original, model = [], Session.compile, small()
    monkeypatch.setattr(Session, "compile", lambda *a, **k: compiled.append(1) or original(*a, **k))
    before = model.generate([[1, 2]], 8, session=reference)
    model.generate([[1] * 40], 20, temperature=1, top_k=2, session=reference)
    assert len(compiled) == 2
    nf.nn.add_lora(model, 2, alpha=200)
    down, numbers = model.blocks[0].mlp.down, np.random.default_rng(1)
    reference.write({v: numbers.normal(size=v.shape) for v in (down.lora_a, down.lora_b)})
    after = model.generate([[1, 2]], 8, session=reference)
    assert after.tolist() != before.tolist()
    assert reference.run(model(after[:, :-1]))[0, 1:].argmax(1).tolist() == after[0, 2:].tolist()


def test_draws_follow_the_logits_the_temperature_and_the_seed(reference):
    model, prompts = small(), np.ones((2000, 1), int)
    logits = reference.run(model([[1]]))[0, 0]

    def drawn(**options):
        return model.generate(prompts, 1, temperature=2, session=reference, **options)[:, 1]

    for top_k in None, 2:
        weights = np.exp(logits / 2) * (logits >= np.sort(logits)[-(top_k or 6)])
        shares = np.bincount(drawn(top_k=top_k, seed=1), minlength=6) / 2000
        np.testing.assert_allclose(shares, weights / weights.sum(), atol=0.035)
    assert drawn(seed=1).tolist() == drawn(seed=1).tolist()
    assert drawn().tolist() != drawn().tolist()


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ([1, 2], {}, r"batch, time"),
        ([[1, 2], [3]], {}, "differ in length"),
        ([[]], {}, "at least one token"),
        ([[1.5]], {}, "1.5|float"),
        ([[1, 9]], {}, "token id"),
        ("Hello", {}, "tokenizer"),
        ([[1]], {"steps": 150}, "at most 150 tokens"),
        ([[1]], {"steps": -1}, "steps"),
        ([[1]], {"temperature": -1}, "temperature"),
        ([[1]], {"top_k": 0}, "top_k"),
        ([[1, 0]], {"mask": [[1, 0]]}, "pad on the left"),
    ],
)
def test_what_cannot_be_meant_is_refused(reference, tokens, options, message):
    with pytest.raises(nf.NbflowError, match=message):
        small().generate(tokens, **{"steps": 1} | options, session=reference)


def test_activation_patching_agrees_with_pytorchs_hooks(tmp_path):
    theirs, model = written(tmp_path, "GPT2LMHeadModel"), nf.models.load(tmp_path)
    clean, corrupt, answer = TOKENS[:1], TOKENS[1:], 5
    tokens, place = nf.placeholder((1, 7), "int64"), nf.placeholder((), "int64")
    logits = model(tokens)
    outputs, here = nf.inspect(logits).outputs, nf.equal(nf.arange(7), place)[:, None]
    torch = pytest.importorskip("torch")
    for layer, block in enumerate(theirs.transformer.h):
        stream = outputs[f"blocks.{layer}"]
        saved = nf.run(stream, {tokens: clean})
        score = nf.substitute(logits, {stream: nf.where(here, saved, stream)})[0, -1, answer]
        for n in range(7):
            chosen, kept = (torch.arange(7) == n)[:, None], torch.tensor(saved)
            hook = block.register_forward_hook(lambda m, x, y, c=chosen, k=kept: k.where(c, y))
            expected = theirs(torch.tensor(corrupt)).logits[0, -1, answer].item()
            hook.remove()
            got = nf.run(score, {tokens: corrupt, place: n})
            assert got == pytest.approx(expected, abs=1e-4)


def test_a_sweep_of_activation_patching_compiles_once_for_each_layer(monkeypatch):
    model, time = small(n_layer=3), 5
    tokens, place = nf.placeholder((1, time), "int64"), nf.placeholder((), "int64")
    score = nf.log_softmax(model(tokens)[0, -1])[2]
    streams = [nf.inspect(score).outputs[f"blocks.{n}"] for n in range(3)]
    clean = nf.run(streams, {tokens: [[1, 2, 3, 4, 5]]})
    plans, make_plan = [], subgraph.make_plan
    monkeypatch.setattr(subgraph, "make_plan", lambda *a: plans.append(1) or make_plan(*a))
    here, effects = nf.equal(nf.arange(time), place)[:, None], []
    for stream, saved in zip(streams, clean, strict=True):
        patched = nf.substitute(score, {stream: nf.where(here, saved, stream)})
        effects += [nf.run(patched, {tokens: [[5, 4, 1, 2, 0]], place: n}) for n in range(time)]
    assert len(plans) == 3
    assert len(np.unique(effects)) > 2 * time
