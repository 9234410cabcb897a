"""Generated code compiles for machines other than this one. Nothing here runs it."""

import llvmlite.binding as llvm
import pytest

import nbflow as nf
from nbflow.backends.cpu import engine, jit
from nbflow.backends.cpu.backend import CpuBackend
from nbflow.backends.cpu.processor import Processor
from nbflow.compiler.plan import make_plan
from nbflow.compiler.step_graph import StepGraph, cut_out
from nbflow.compiler.tasks import walk
from tests.backends.cuda import test_generated_code as cuda

APPLE_SILICON = Processor("apple-m1", "", 16, 32, "arm64-apple-darwin22.0.0")
INTEL_MAC = Processor("haswell", "", 32, 16, "x86_64-apple-darwin22.0.0")


def a_step():
    """A product, reductions, a lookup with its check and scatter, a loop, a branch and `pow`."""
    rows, labels = nf.placeholder((40, 6), "int64"), nf.placeholder((40,), "int64")
    words = nf.transpose(nf.nn.Embedding(50, 24)(rows), (1, 0, 2))
    mix = nf.nn.Dense(24, 24)
    state, _ = nf.scan(lambda h, x: (nf.tanh(mix(h) + x), h), nf.zeros((40, 24)), words)
    loss = nf.softmax_cross_entropy(state, labels)
    shown = nf.cond(loss > 1, lambda: loss**loss, lambda: nf.sin(loss))
    return (rows, labels), (shown,), nf.optim.Adam(1e-3).updates(loss)


@pytest.mark.parametrize("processor", [APPLE_SILICON, INTEL_MAC], ids=lambda p: p.triple)
def test_code_for_macos_has_the_names_that_its_linker_looks_for(processor):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    backend = CpuBackend(1, processor)
    step = cut_out(StepGraph(*a_step()), training=True, clock=nf.variable(0, "int64"), stand_ins={})
    plan = make_plan(step, {}, lambda node: "cpu:0", {"cpu:0": backend.target})
    sources = set(map(backend.source, walk(plan.tasks))) - {None}
    assert len(sources) > 10
    for source in sources:
        code = jit.object_code(source, processor)
        assert code.startswith(b"\xcf\xfa\xed\xfe") and b"_kernel\0" in code  # Mach-O
    # llvmlite can assemble only this machine's own instructions, which the engine has a few of.
    if engine.is_x86(processor.triple) == engine.is_x86():
        assert b"_PyThread_release_lock\0" in jit.object_code(engine.source(processor), processor)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 100, 120])
def test_code_for_every_generation_of_cards(architecture):
    assert cuda.compiles(cuda.grids_of(*cuda.planned(*a_step())), architecture)
