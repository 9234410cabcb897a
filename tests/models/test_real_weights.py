"""Published models, downloaded from the Hugging Face hub, beside `transformers`."""

import numpy as np
import pytest

import nbflow as nf
from tests.models.hub_models import libraries, their_output, their_text

pytestmark = pytest.mark.slow
TEXTS = ["The capital of France is Paris, and that of Italy is", "Once upon a time"]


def both(name, kind):
    pytest.importorskip("huggingface_hub")
    theirs = getattr(libraries()[1], kind).from_pretrained(name, dtype="float32")
    return nf.models.load(name), theirs


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("openai-community/gpt2", "AutoModelForCausalLM"),
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
        ("google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
        ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    ],
)
def test_a_text_model(name, kind):
    (ours, theirs), tokenizer = both(name, kind), nf.models.tokenizer(name)
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(TEXTS)
    tokens, mask = (np.array([getattr(e, x) for e in encoded]) for x in ("ids", "attention_mask"))
    assert not mask.all()
    expected = their_output(theirs, tokens, attention_mask=mask)
    np.testing.assert_allclose(nf.run(ours(tokens, mask=mask)), expected, atol=1e-3, rtol=0)
    if kind == "AutoModelForCausalLM":
        prompt = tokens[:1]
        np.testing.assert_array_equal(ours.generate(prompt, 50), their_text(theirs, prompt, 50))


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_an_image_model(name):
    ours, theirs = both(name, "AutoModelForImageClassification")
    picture = np.random.default_rng(0).integers(0, 256, (12, 16, 3), "uint8")
    images = nf.models.prepare_images(name, picture)
    got = nf.run(ours(images))
    np.testing.assert_allclose(got, their_output(theirs, images), atol=1e-3, rtol=0)
    assert ours.labels[got.argmax()] == theirs.config.id2label[got.argmax()]
