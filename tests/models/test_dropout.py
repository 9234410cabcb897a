"""Dropout on attention weights: in training steps only, and at no cost to the others."""

import numpy as np
import pytest

import nbflow as nf
from nbflow.compiler.step_graph import StepGraph, cut_out
from nbflow.ir.traversal import ordered
from nbflow.nn.attention import attend
from tests.models.hub_models import IMAGES, TOKENS, written


def ops_of_a_step(results, training):
    clock = nf.variable(0, "int64", trainable=False)
    step = cut_out(StepGraph((), tuple(results), {}), training=training, clock=clock, stand_ins={})
    return {node.op.name for node in ordered(step.results)}


def test_training_drops_weights_and_differentiates_through_those_kept(session):
    torch = pytest.importorskip("torch")
    arrays = np.random.default_rng(0).normal(size=(3, 40, 4, 4)).astype("float32")
    q, k, v = nf.variable(arrays[0]), nf.variable(arrays[1]), nf.variable(np.eye(4))
    seen = np.array([True, False, True, True])
    weights = attend(q, k, v, nf.constant(seen), True, 0.75)
    fetches = [weights, *nf.grad(nf.sum(weights * arrays[2]), [q, k, v])]
    allowed = np.tri(4, dtype=bool) & seen
    for training in True, False:
        got = session.run(fetches, training=training)
        kept = got[0] != 0
        assert kept[:, allowed].mean() == (pytest.approx(0.75, abs=0.1) if training else 1)
        theirs = [torch.tensor(x.initial.copy(), requires_grad=True) for x in (q, k, v)]
        scores = (theirs[0] @ theirs[1].mT / 2).masked_fill(torch.tensor(~allowed), -np.inf)
        y = scores.softmax(-1) * torch.tensor(kept) / (0.75 if training else 1) @ theirs[2]
        slopes = torch.autograd.grad(y, theirs, torch.tensor(arrays[2]))
        for ours, expected in zip(got, [y.detach(), *slopes], strict=True):
            np.testing.assert_allclose(ours, expected.numpy(), atol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "rate", "others"),
    [
        ("GPT2Model", "attn_pdrop", {"embd_pdrop": 0, "resid_pdrop": 0}),
        ("LlamaModel", "attention_dropout", {}),
        ("BertModel", "attention_probs_dropout_prob", {"hidden_dropout_prob": 0}),
        ("ViTModel", "attention_probs_dropout_prob", {}),
    ],
)
def test_a_configs_rate_is_applied_and_other_steps_stay_fused(tmp_path, architecture, rate, others):
    written(tmp_path, architecture, **{rate: 0.5})
    run, fused = nf.Session("reference").run, {"attention", "attention_gradient"}
    for settings, drops in ({}, True), ({rate: 0}, False):
        model = nf.models.load(tmp_path, **others, **settings)
        y = model(IMAGES if architecture == "ViTModel" else TOKENS)
        assert np.allclose(run(y, training=True), run(y), atol=1e-5) != drops
        results = [y, *nf.grad(nf.sum(y * y), list(model.variables().values()))]
        inference = ops_of_a_step(results, training=False)
        assert fused <= inference
        assert not any("softmax" in name for name in inference)
        assert ops_of_a_step(results, training=True) & fused == (set() if drops else fused)
