"""The benchmark's command line."""

import argparse
import sys
from collections.abc import Callable, Collection
from functools import partial

import torch

from fsdp_backend import _launch
from fsdp_backend.bench.measurement import BUFFERS, Case
from fsdp_backend.bench.ops import OPS
from fsdp_backend.bench.plot import output_file, picture_file
from fsdp_backend.bench.sweep import run_sweep
from fsdp_backend.options import parse_size

_DTYPES = ("float32", "bfloat16", "float16", "float64", "int32", "int64")


def _parse_sizes(text: str) -> list[int]:
    try:
        return [parse_size(size.strip()) for size in text.split(",")]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _names_from(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [name.strip() for name in text.split(",")]
        for name in names:
            if name not in choices:
                raise argparse.ArgumentTypeError(
                    f"expected any of {', '.join(choices)}; got {name!r}"
                )
        return names

    return parse


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m fsdp_backend.bench",
        description='Times collectives on "fsdp" and on the stock backend, and checks their '
        "values. Starts its own ranks, or joins those of torchrun. Separate list items by commas.",
    )
    parser.add_argument(
        "--ops",
        type=_names_from(OPS),
        default=list(OPS),
        help=f"any of {', '.join(OPS)} (default: all)",
    )
    parser.add_argument(
        "--sizes",
        type=_parse_sizes,
        default="4KiB,64KiB,1MiB,8MiB,64MiB",
        help="sizes of the full tensor, rounded down to equal shards (default: %(default)s)",
    )
    parser.add_argument(
        "--dtypes",
        type=_names_from(_DTYPES),
        default="float32,bfloat16",
        help=f"any of {', '.join(_DTYPES)} (default: %(default)s)",
    )
    parser.add_argument(
        "--buffers",
        type=_names_from(BUFFERS),
        default=list(BUFFERS),
        help="our tensors: ordinary from torch.empty, symmetric from fb.empty and fb.register "
        "(default: both). With the second, NCCL also gets symmetric windows",
    )
    parser.add_argument(
        "--no-timing", action="store_true", help="only check the values and show the paths"
    )
    parser.add_argument("--json", type=output_file, metavar="FILE", help="write the results here")
    parser.add_argument(
        "--plot",
        type=picture_file,
        metavar="FILE",
        help="draw time and bandwidth against size, as .png, .svg or .pdf; needs matplotlib",
    )
    _launch.add_layout_flags(parser)
    return parser


def main() -> int:
    parser = _make_parser()
    flags = parser.parse_args()
    if flags.no_timing and flags.plot:
        parser.error("argument --plot: with --no-timing there is nothing to draw")
    layout = _launch.choose_layout(parser, flags)

    cases = [
        Case(op, getattr(torch, dtype), size)
        for op in flags.ops
        for dtype in flags.dtypes
        for size in flags.sizes
    ]
    for case in cases:
        smallest = case.granule(layout.world_size)
        if case.size < smallest:
            parser.error(
                f"argument --sizes: {case.op} of {case.dtype} on {layout.world_size} ranks "
                f"needs at least {smallest} bytes, got {case.size}"
            )
    sweep = partial(
        run_sweep,
        cases=cases,
        buffers=flags.buffers,
        json=flags.json,
        picture=flags.plot,
        timed=not flags.no_timing,
    )
    return _launch.launch(sweep, layout)


if __name__ == "__main__":
    sys.exit(main())
