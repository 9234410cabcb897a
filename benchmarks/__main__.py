"""`python -m benchmarks` measures the step's targets, and fails if one is missed."""

import argparse
import importlib
import sys

from benchmarks import report

_ON_BOTH = (
    *("steps", "large", "changing_shapes", "transformations", "pretrained", "start", "memory"),
    *("devices", "fit", "watching", "accuracy"),
)
PARTS = {
    "cpu": (*_ON_BOTH, "manners", "growth", "drawing", "sweep"),
    "gpu": (*_ON_BOTH, "iterables"),
}
BY_WORKLOAD = ("steps", "large", "start", "memory")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join(PARTS['cpu'])}; by default all"
    )
    parser.add_argument("--backend", choices=PARTS, default="cpu")
    parser.add_argument("--only", nargs="+", help="workloads, for steps, large, start and memory")
    given = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    report.describe_machine()
    for part in given.parts or PARTS[given.backend]:
        workloads = [given.only] if given.only and part in BY_WORKLOAD else []
        importlib.import_module(f"benchmarks.{part}").run(given.backend, *workloads)
    return bool(report.missed)


if __name__ == "__main__":
    sys.exit(main())
