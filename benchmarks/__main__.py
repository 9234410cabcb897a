"""`python -m benchmarks` measures the step's targets, and fails if one is missed."""

import argparse
import importlib
import os
import sys

from benchmarks import avx2, report

_ON_BOTH = (
    *("steps", "large", "changing_shapes", "transformations", "pretrained", "start", "memory"),
    *("devices", "fit", "watching", "accuracy"),
)
PARTS = {
    "cpu": (*_ON_BOTH, "manners", "growth", "drawing", "sweep"),
    "gpu": (*_ON_BOTH, "iterables"),
}
BY_WORKLOAD = ("steps", "large", "start", "memory", "release")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"release, or any of {', '.join(PARTS['cpu'])}; by default those"
    )
    parser.add_argument("--backend", choices=PARTS, default="cpu")
    parser.add_argument("--only", nargs="+", help=f"workloads, for {', '.join(BY_WORKLOAD)}")
    parser.add_argument("--avx2", action="store_true", help="for large and changing_shapes")
    given = parser.parse_args()
    if given.avx2:
        if not given.parts or set(given.parts) - {"large", "changing_shapes"}:
            parser.error("--avx2 is for the parts large and changing_shapes")
        os.environ.update(avx2.LIBRARIES)
    sys.stdout.reconfigure(line_buffering=True)
    report.describe_machine()
    for part in given.parts or PARTS[given.backend]:
        workloads = [given.only] if given.only and part in BY_WORKLOAD else []
        importlib.import_module(f"benchmarks.{part}").run(given.backend, *workloads)
    return bool(report.missed)


if __name__ == "__main__":
    sys.exit(main())
