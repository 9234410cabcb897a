"""Holding nbflow and PyTorch to AVX2, which most laptops have, on a processor with AVX-512.

The caches and the clock stay this machine's. It applies to the processes that are started later.
"""

import os

LIBRARIES = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}


def follow_the_libraries():
    """If the environment holds the libraries to AVX2, hide AVX-512 from generated code too."""
    if LIBRARIES.items() <= os.environ.items():
        import llvmlite.binding as llvm  # not sooner: `start` and `pretrained` time this import

        features = llvm.get_host_cpu_features()
        features.update({name: False for name in features if "avx512" in name or "evex" in name})
        llvm.get_host_cpu_features, llvm.get_host_cpu_name = lambda: features, lambda: "znver3"
