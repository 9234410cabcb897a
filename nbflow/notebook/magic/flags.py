"""Parsing the flags on the first line of a `%%nbflow` cell."""

from __future__ import annotations

import argparse
import difflib
import itertools
import re
import shlex
from typing import NoReturn

from IPython.core.error import UsageError

from nbflow.ir.errors import DeviceError
from nbflow.ops.core.scopes import device_name
from nbflow.runtime.setup import PRECISIONS

USAGE = (
    "%%nbflow [name] [--backend B] [--precision P] [--device D] [--run NAME ...] [--feed DICT] "
    "[--grads] [--keep] [--no-draw]"
)

_FEED = re.compile(r"(?<!\S)--feed[\s=]+(?!--|\s)(.+?)(?=\s+--[a-z]|$)")
"""The dict is Python, in which a shell's rules for spaces and quotes do not hold."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _device(text: str) -> str:
    try:
        return device_name(text)
    except DeviceError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> _Parser:
    parser = _Parser(
        "%%nbflow",
        usage=USAGE.replace("%", "%%"),
        description="Run a cell that builds a graph, and draw the graph. Running the cell again "
        "replaces what it built. If it fails, its earlier run stays in place.",
        add_help=False,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("name", nargs="?", help="identifies the cell; by default, the names that it binds do")
    add(
        "--backend",
        choices=["auto", "reference", "cpu", "gpu"],
        metavar="B",
        help="switch the default session to auto, reference, cpu or gpu, from now on",
    )
    add(
        "--precision",
        choices=PRECISIONS,
        metavar="P",
        help="switch the default session to float32, tf32 or bfloat16, from now on",
    )
    add("--device", type=_device, metavar="D", help="place the cell's nodes on a device: gpu:1")
    add("--run", nargs="+", action="extend", metavar="NAME", help="print the values of tensors")
    add("--feed", metavar="DICT", help="feeds, such as {x: data}; the picture then shows values")
    add("--grads", action="store_true", help="show gradients; a name after it picks the loss")
    add("--keep", action="store_true", help="keep the weights and optimiser state that still fit")
    add("--no-draw", action="store_true", help="show no picture")
    add("-h", "--help", action="store_true", help="show this text, and run nothing")
    return parser


_PARSER = _parser()
HELP = _PARSER.format_help()


def parse(line: str, cell: int) -> argparse.Namespace:
    """The flags on `line`. `feed` is the text of a Python expression, and `place` quotes it all."""
    place = f"  Cell In[{cell}], line 1:  %%nbflow {line.strip()}"
    try:
        return _parsed(line, argparse.Namespace(place=place))
    except UsageError as error:
        raise UsageError(f"{error}\n{place}\nUsage: {USAGE}") from None


def _parsed(line: str, flags: argparse.Namespace) -> argparse.Namespace:
    quoted = _FEED.sub(lambda found: "--feed=" + shlex.quote(found[1]), line.strip())
    try:
        words = shlex.split(quoted, comments=True)
    except ValueError as error:
        _PARSER.error(f"{error}.")
    flags, unknown = _PARSER.parse_known_args(words, flags)
    after = [word for flag, word in itertools.pairwise(words) if flag == "--grads"]
    flags.loss = next((word for word in after if not word.startswith("-")), None)
    if flags.loss in unknown:  # otherwise it is the cell's name, and the loss only if there is one
        unknown.remove(flags.loss)
    if unknown:
        near = difflib.get_close_matches(unknown[0], re.findall(r"--[a-z-]+", USAGE), 1)
        hint = f" Did you mean {near[0]}?" if near else ""
        _PARSER.error(f"%%nbflow does not know {unknown[0]!r}.{hint}")
    if flags.grads and flags.no_draw:
        _PARSER.error("--grads shows gradients in the picture, which --no-draw leaves out.")
    flags.run = [
        name for names in flags.run or [] for name in re.split(r",(?![^[]*])", names) if name
    ]
    return flags
