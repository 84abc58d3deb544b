"""Continue a prompt with a .pap file or an ncnn graph."""

import math
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from weightmill.cli.terminal import printable


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a .pap, .ncnn.param or .ncnn.bin")
    parser.add_argument("--prompt", default="", metavar="TEXT", help="the text to continue")
    parser.add_argument(
        "-n", type=_whole_number, default=64, help="the most new tokens (default: 64)"
    )
    parser.add_argument(
        "--temperature",
        type=_temperature,
        default=0.0,
        metavar="T",
        help="sample at this temperature (default: 0, the likeliest token each time)",
    )
    parser.add_argument("--seed", type=_whole_number, default=0, help="for sampling (default: 0)")


def main(args: Namespace) -> int:
    from weightmill.runtime.generation import as_text, generate, load, prompt_ids

    model = load(args.file)
    ids = prompt_ids(model, args.prompt)
    _write(args.prompt)
    for text in as_text(model, ids, generate(model, ids, args.n, args.temperature, args.seed)):
        _write(text)
    _write("\n")
    return 0


def _write(text: str) -> None:
    if sys.stdout.isatty():  # A model can spell escape sequences.
        text = "".join(
            char if char in "\n\t" or char > "\x9f" else printable(char) for char in text
        )
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "replace"))
    sys.stdout.buffer.flush()


def _whole_number(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a whole number from 0")
    return int(text)


def _temperature(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number from 0")
