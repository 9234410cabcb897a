"""GPT-2 beside PyTorch: the first logits and their memory, generation, and a step of LoRA.

    python -m benchmarks.pretrained [--backend gpu] [--random [--layers N]] [--steps N]

The peer is `transformers`. `--random` writes a model of GPT-2's sizes, for a machine that cannot
download one.
"""

import argparse
import json
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import report

NAME = "openai-community/gpt2"
PROMPT = np.random.default_rng(0).integers(0, 50257, (1, 16))
BATCH = np.random.default_rng(1).integers(0, 50257, (2, 129))
RANK = 4


def write_random(folder, layers):
    from safetensors.numpy import save_file

    shapes = {"wte.weight": (50257, 768), "wpe.weight": (1024, 768)}
    dense = {"attn.c_attn": (768, 2304), "attn.c_proj": (768, 768)}
    dense |= {"mlp.c_fc": (768, 3072), "mlp.c_proj": (3072, 768)}
    norms = ["ln_f", *(f"h.{n}.ln_{k}" for n in range(layers) for k in (1, 2))]
    shapes |= {f"{norm}.{part}": (768,) for norm in norms for part in ("weight", "bias")}
    for n in range(layers):
        for name, shape in dense.items():
            shapes |= {f"h.{n}.{name}.weight": shape, f"h.{n}.{name}.bias": shape[1:]}
    random = np.random.default_rng(0)
    arrays = {k: 0.02 * random.standard_normal(shape, "float32") for k, shape in shapes.items()}
    arrays |= {f"{norm}.weight": np.ones(768, "float32") for norm in norms}
    save_file(arrays, Path(folder, "model.safetensors"), {"format": "pt"})
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_layer": layers}
    Path(folder, "config.json").write_text(json.dumps(config))


def first_logits(folder, backend):
    """Seconds from before the import, with no compiled code cached; and peak over weights."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NBFLOW_CACHE"] = cache
        start = time.perf_counter()
        import nbflow as nf

        model = nf.models.load(folder)
        nf.Session(backend).run(model(PROMPT))
        seconds = time.perf_counter() - start
    weights = sum(4 * variable.size for variable in model.variables().values())
    return seconds, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / weights


def median_seconds(job, repeats):
    job()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def ours(folder, backend, steps, repeats):
    import nbflow as nf

    session, model = nf.Session(backend), nf.models.load(folder, attn_pdrop=0)
    text = model.generate(PROMPT, steps, session=session)
    generating = median_seconds(lambda: model.generate(PROMPT, steps, session=session), repeats)
    nf.nn.add_lora(model, RANK, where="qkv")
    tokens = nf.placeholder(BATCH.shape, "int64")
    loss = nf.softmax_cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])
    step = session.compile(loss, updates=nf.optim.Adam(1e-4).updates(loss), training=True)
    return text, generating, median_seconds(lambda: step({tokens: BATCH}), repeats)


def theirs(folder, backend, steps, repeats):
    import torch

    device = "cuda" if backend == "gpu" else "cpu"
    generate, adapt = with_transformers(folder, device)
    prompt, batch = torch.tensor(PROMPT, device=device), torch.tensor(BATCH)
    with torch.no_grad():
        text = generate(prompt, steps).cpu().numpy()
        generating = median_seconds(lambda: generate(prompt, steps).cpu(), repeats)
    adapters = []

    def adapter():
        a = torch.randn(768, RANK, device=device).mul(0.02).requires_grad_()
        b = torch.zeros(RANK, 2304, device=device, requires_grad=True)
        adapters.extend([a, b])
        return lambda x: x @ a @ b

    forward = adapt(adapter)
    optimizer = torch.optim.Adam(adapters, 1e-4)

    def step():
        tokens = batch.to(device)
        logits = forward(tokens[:, :-1]).flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return text, generating, median_seconds(step, repeats)


def with_transformers(folder, device):
    """As on nbflow's side, the attention weights have no dropout."""
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.GPT2LMHeadModel.from_pretrained(folder, attn_pdrop=0.0).to(device)
    model.generation_config.eos_token_id = None

    def generate(prompt, steps):
        mask = prompt.new_ones(prompt.shape)
        return model.generate(prompt, attention_mask=mask, max_new_tokens=steps, pad_token_id=0)

    def adapt(adapter):
        for block in model.train().requires_grad_(False).transformer.h:
            added = adapter()
            block.attn.c_attn.register_forward_hook(lambda _, x, y, f=added: y + f(x[0]))
        return lambda tokens: model(tokens, use_cache=False).logits

    return generate, adapt


def compare(folder, backend, steps, repeats):
    seconds, memory = report.apart(first_logits, folder, backend)
    report.check("seconds from the import to GPT-2's first logits", seconds, 10)
    if backend == "cpu":
        report.check("peak memory of that process, over the weights", memory, 1.5)
    text, *mine = report.apart(ours, folder, backend, steps, repeats)
    their_text, *others = report.apart(theirs, folder, backend, steps, repeats)
    report.check("tokens that differ from those of transformers", np.sum(text != their_text), 0)
    jobs = f"generating {steps} tokens", f"a LoRA step on {BATCH[:, 1:].shape} tokens"
    for job, a, b in zip(jobs, mine, others, strict=True):
        report.check(f"{job}, over transformers", a / b, 1, f"({a * 1e3:.1f} and {b * 1e3:.1f} ms)")


def run(backend, random=False, layers=12, steps=50, repeats=5):
    with tempfile.TemporaryDirectory() as folder:
        if random or backend == "gpu":
            report.apart(write_random, folder, layers)
        else:
            from huggingface_hub import hf_hub_download

            paths = [hf_hub_download(NAME, name) for name in ("config.json", "model.safetensors")]
            folder = str(Path(paths[0]).parent)
        compare(folder, backend, steps, repeats)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.pretrained", description=__doc__)
    parser.add_argument("--backend", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--random", action="store_true", help="random weights, as on a GPU")
    parser.add_argument("--layers", type=int, default=12, help="of the random model")
    parser.add_argument("--steps", type=int, default=50, help="tokens to generate")
    parser.add_argument("--repeats", type=int, default=5)
    report.describe_machine()
    run(**vars(parser.parse_args()))
    return bool(report.missed)


if __name__ == "__main__":
    sys.exit(main())
