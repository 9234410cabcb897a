"""`nf.models.load` gives what `transformers` gives, or says what it cannot do."""

import json
import pickle
import sys

import numpy as np
import pytest

import nbflow as nf
from tests.models.hub_models import IMAGES, MASK, TOKENS, libraries, their_output, written

ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-4, rtol=1e-4)


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def run():
    """What is tested here is the graph, so nothing needs to be compiled."""
    return nf.Session("reference").run


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("GPT2LMHeadModel", {}),
        ("GPT2LMHeadModel", {"tie_word_embeddings": False, "n_inner": 16}),
        ("GPT2Model", {"activation_function": "relu", "layer_norm_epsilon": 0.1}),
        ("GPT2ForSequenceClassification", {"pad_token_id": 0, "num_labels": 3}),
        ("LlamaForCausalLM", ROPE),
        ("LlamaForCausalLM", {"tie_word_embeddings": True, "head_dim": 8, "mlp_bias": True}),
        ("LlamaModel", {"attention_bias": True, "num_key_value_heads": 4}),
        ("LlamaForSequenceClassification", {"pad_token_id": 0}),
        ("BertForMaskedLM", {}),
        ("BertForPreTraining", {}),
        ("BertModel", {"hidden_act": "gelu_new"}),
        ("BertForSequenceClassification", {"num_labels": 3}),
        ("BertForTokenClassification", {"num_labels": 5}),
    ],
)
def test_a_text_model_agrees_with_transformers(run, tmp_path, architecture, settings):
    theirs, ours = written(tmp_path, architecture, **settings), nf.models.load(tmp_path)
    tokens, mask = (nf.placeholder(("batch", "time"), "int64") for _ in range(2))
    padded = TOKENS * MASK
    assert_close(run(ours(tokens), {tokens: padded}), their_output(theirs, padded))
    got = run(ours(tokens, mask=mask), {tokens: padded, mask: MASK})
    assert_close(got, their_output(theirs, padded, attention_mask=MASK))


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("ResNetForImageClassification", {"num_labels": 3}),
        ("ResNetModel", {"layer_type": "basic", "downsample_in_first_stage": True}),
        ("ResNetModel", {"hidden_act": "silu"}),
        ("ViTForImageClassification", {"num_labels": 3}),
        ("ViTModel", {"qkv_bias": False, "patch_size": [4, 8]}),
    ],
)
def test_an_image_model_agrees_with_transformers(run, tmp_path, architecture, settings):
    theirs, ours = written(tmp_path, architecture, **settings), nf.models.load(tmp_path)
    images = nf.placeholder(("batch", 3, 16, 16))
    assert_close(run(ours(images), {images: IMAGES}), their_output(theirs, IMAGES))


def test_padding_on_the_left_and_segments(run, tmp_path):
    left = MASK[:, ::-1].copy()
    theirs = written(tmp_path / "llama", "LlamaForCausalLM")
    got = run(nf.models.load(tmp_path / "llama")(TOKENS, left))
    assert_close(got[left == 1], their_output(theirs, TOKENS, attention_mask=left)[left == 1])
    theirs = written(tmp_path / "bert", "BertModel")
    got = run(nf.models.load(tmp_path / "bert")(TOKENS, segments=MASK))
    assert_close(got, their_output(theirs, TOKENS, token_type_ids=MASK))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_shards_of_16_bits(run, tmp_path, dtype):
    theirs = written(tmp_path / "whole", "LlamaForCausalLM").to(getattr(libraries()[0], dtype))
    theirs.save_pretrained(tmp_path, max_shard_size="4KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    got = run(nf.models.load(tmp_path)(TOKENS))
    assert got.dtype == "float32"
    exact = type(theirs).from_pretrained(tmp_path, dtype="float32")
    assert_close(got, their_output(exact, TOKENS))


@pytest.mark.parametrize(
    ("architecture", "inputs"),
    [
        ("GPT2LMHeadModel", TOKENS),
        ("BertForMaskedLM", TOKENS),
        ("ResNetForImageClassification", IMAGES),
    ],
)
def test_a_new_head_sits_on_the_old_body_and_trains(tmp_path, architecture, inputs):
    no_noise = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    written(tmp_path, architecture, **no_noise if architecture.startswith("Bert") else {})
    body, model = nf.models.load(tmp_path, classes=0), nf.models.load(tmp_path, classes=2)
    for path, variable in body.variables().items():
        np.testing.assert_array_equal(model.variables()[path].initial, variable.initial)
    model.freeze().head.unfreeze()
    loss, session = nf.softmax_cross_entropy(model(inputs), [0, 1]), nf.Session("reference")
    before = session.run(loss)
    assert before == pytest.approx(np.log(2), abs=0.2)
    nf.Trainer(loss, nf.optim.SGD(0.05), session=session, quiet=True).fit(steps=5)
    assert session.run(loss) < before


@pytest.fixture
def gpt2(tmp_path):
    written(tmp_path, "GPT2LMHeadModel")
    return tmp_path


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5"}, "model_type 't5' is unsupported"),
        ({"architectures": ["GPT2DoubleHeadsModel"]}, "GPT2DoubleHeadsModel"),
        ({"activation_function": "mish"}, "mish"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "code.Model"}}, "auto_map"),
        (
            {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 2}},
            "rope_type = 'linear'",
        ),
        ({"n_head": "2"}, "n_head has to be a whole number"),
        ({"layer_norm_epsilon": float("nan")}, "layer_norm_epsilon has to be a number"),
        ({"n_head": 0}, "n_head has to be a whole number from 1 up"),
        ({"n_inner": "64"}, "n_inner has to be a whole number from 1 up or null"),
        ({"attn_pdrop": 1}, "attn_pdrop has to be a number from 0 up and below 1"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings has to be true or false"),
        ({"model_type": "resnet", "depths": None}, "depths has to be a list of sizes"),
        ({"model_type": "resnet", "depths": [1]}, "one for each stage"),
        ({"rope_scaling": "linear"}, "rope_scaling has to be a JSON object"),
        ({"architectures": None}, "has to name its head"),
        ({"is_causal": False}, "is_causal = False is unsupported"),
        ({"n_layer": 1}, r"transformer\.h\.1\.attn\.c_attn\.bias has no place"),
        ({"n_layer": 3}, r"blocks\.2\.attention_norm\.scale is missing"),
        ({"vocab_size": 61}, r"the shape \(60, 16\), not \(61, 16\)"),
    ],
)
def test_what_cannot_be_built_is_named(gpt2, changes, message):
    edit_config(gpt2, **changes)
    with pytest.raises(nf.FormatError, match=message):
        nf.models.load(gpt2)


def test_a_new_head_starts_with_the_configs_spread(gpt2):
    edit_config(gpt2, initializer_range=0.5)
    assert nf.models.load(gpt2, 100).head.weight.initial.std() == pytest.approx(0.5, rel=0.1)


def test_settings_replace_those_of_the_config(gpt2):
    assert nf.models.load(gpt2, resid_pdrop=0.25).blocks[0].dropout.keep_prob == 0.75
    with pytest.raises(nf.GraphError, match="no setting dropout"):
        nf.models.load(gpt2, dropout=0)


def test_files_that_are_absent_or_unsafe_are_explained(gpt2):
    with pytest.raises(nf.FormatError, match="Give the folder"):
        nf.models.load(gpt2 / "model.safetensors")
    with pytest.raises(FileNotFoundError, match="no folder"):
        nf.models.load(gpt2 / "elsewhere")
    (gpt2 / "model.safetensors").rename(gpt2 / "pytorch_model.bin")
    with pytest.raises(nf.FormatError, match="reads only safetensors"):
        nf.models.load(gpt2)
    (gpt2 / "model.safetensors").write_bytes(pickle.dumps({}))
    with pytest.raises(nf.FormatError, match="never unpickles"):
        nf.models.load(gpt2)
    (gpt2 / "config.json").write_text("{")
    with pytest.raises(nf.FormatError, match=r"config\.json is not valid JSON"):
        nf.models.load(gpt2)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot delete an open file")
def test_a_model_outlives_its_replaced_file_and_notices_an_overwritten_one(run, gpt2):
    file = gpt2 / "model.safetensors"
    expected, model = run(nf.models.load(gpt2)(TOKENS)), nf.models.load(gpt2)
    content = file.read_bytes()
    file.unlink()
    np.testing.assert_array_equal(run(model(TOKENS)), expected)
    file.write_bytes(content)
    model = nf.models.load(gpt2)
    file.write_bytes(b"")
    with pytest.raises(nf.FormatError, match="overwritten"):
        run(model(TOKENS))


def test_inputs_that_cannot_be_meant_are_explained(run, gpt2):
    model, tokens = nf.models.load(gpt2), nf.placeholder(("batch", "time"), "int64")
    with pytest.raises(nf.DTypeError, match="tokenizer"):
        model("Hello")
    with pytest.raises(nf.ShapeError, match=r"\[ids\]"):
        model([1, 2, 3])
    with pytest.raises(nf.ShapeError, match="at most 70 tokens"):
        model(np.ones((1, 71), int))
    with pytest.raises(nf.FeedError, match="reads 70 tokens"):
        run(model(tokens), {tokens: np.ones((1, 71), int)})
    to_add = np.where(MASK, 0, -np.inf)
    with pytest.raises(nf.FeedError, match="0 for padding"):
        run(model(TOKENS, to_add))
    with pytest.raises(nf.FeedError, match="0 for padding"):
        model.generate(TOKENS, 1, mask=to_add)
    np.testing.assert_array_equal(run(model(TOKENS, MASK * 1.0)), run(model(TOKENS, MASK)))
    with pytest.raises(nf.GraphError, match="3 heads cannot share 16"):
        nf.models.load(gpt2, n_head=3)
    resnet = nf.models.ResNet(nf.models.ResNetConfig(8, [8], [1]))
    with pytest.raises(nf.ShapeError, match=r"\(batch, 3, height, width\)"):
        resnet(IMAGES.transpose(0, 2, 3, 1))
    with pytest.raises(nf.DTypeError, match="prepare_images"):
        resnet(nf.placeholder((1, 3, 8, 8), "uint8"))


@pytest.mark.parametrize(
    ("processor", "settings"),
    [
        ("ViTImageProcessorPil", {"size": {"height": 24, "width": 16}}),
        ("ConvNextImageProcessorPil", {"size": {"shortest_edge": 21}}),
    ],
)
def test_pictures_are_prepared_as_transformers_does(tmp_path, processor, settings):
    theirs = getattr(libraries()[1], processor)(**settings, image_mean=[0.4, 0.5, 0.6])
    theirs.save_pretrained(tmp_path)
    picture = np.random.default_rng(0).integers(0, 256, (50, 37, 3), "uint8")
    pytest.importorskip("PIL.Image").fromarray(picture).save(tmp_path / "picture.png")
    got = nf.models.prepare_images(tmp_path, [picture, tmp_path / "picture.png"])
    assert_close(got, theirs([picture, picture], return_tensors="np")["pixel_values"])
