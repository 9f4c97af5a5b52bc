"""Draws time and bandwidth against size. As a program, it draws the results in a JSON file."""

import argparse
import importlib.util
from pathlib import Path

from fsdp_backend.bench.results import Result, read_json
from fsdp_backend.bench.table import format_size

_FORMATS = (".png", ".svg", ".pdf")
_LINES = ("-", "--", ":", "-.")


def output_file(text: str) -> Path:
    """An argparse type, so that a mistake shows before the run and not after it."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"expected a file in a folder that exists, got {text!r}")
    return path


def picture_file(text: str) -> Path:
    if Path(text).suffix not in _FORMATS:
        raise argparse.ArgumentTypeError(f"expected a name that ends in {', '.join(_FORMATS)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("drawing needs matplotlib: pip install matplotlib")
    return output_file(text)


def draw(path: Path, setup: str, results: list[Result]) -> None:
    """Gives each op a column, each contender a colour and each dtype a kind of line."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    ops = list(dict.fromkeys(result.op for result in results))
    dtypes = list(dict.fromkeys(result.dtype for result in results))
    names = sorted({_name(result) for result in results}, key=lambda n: ("fsdp" not in n, n))
    colours = {name: f"C{index}" for index, name in enumerate(names)}
    lines = {dtype: _LINES[index % len(_LINES)] for index, dtype in enumerate(dtypes)}

    figure = Figure(figsize=(max(3.3 * len(ops), 7), 5.6), dpi=90, layout="constrained")
    figure.suptitle(setup, fontsize="medium")
    axes = figure.subplots(2, len(ops), sharex=True, sharey="row", squeeze=False)
    curves: dict[tuple[str, str, str], list[Result]] = {}
    for result in sorted(results, key=lambda result: result.bytes):
        curves.setdefault((result.op, _name(result), result.dtype), []).append(result)
    for (op, name, dtype), curve in curves.items():
        time, bandwidth = axes[:, ops.index(op)]
        sizes = [result.bytes for result in curve]
        style = {"color": colours[name], "linestyle": lines[dtype], "marker": "."}
        time.loglog(sizes, [result.seconds * 1e6 for result in curve], **style)
        bandwidth.semilogx(sizes, [result.algbw for result in curve], **style)
        time.set_title(op)

    for plot in axes.flat:
        plot.set_xscale("log", base=16)
        plot.xaxis.set_major_formatter(lambda size, _: format_size(round(size)))
        plot.tick_params("x", which="minor", bottom=False, labelbottom=False)
        plot.tick_params(labelsize="small")
        plot.grid(alpha=0.3)
    axes[0, 0].set_ylabel("µs per call")
    axes[1, 0].set(ylabel="algorithm bandwidth, GB/s", ylim=(0, None))
    keys = [Line2D([], [], color=colour, label=name) for name, colour in colours.items()]
    keys += [Line2D([], [], color="gray", ls=line, label=dtype) for dtype, line in lines.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(ops) + 2, frameon=False)
    figure.savefig(path)


def _name(result: Result) -> str:
    return f"{result.backend}, {result.buffers}"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m fsdp_backend.bench.plot", description="Draws what --json has written."
    )
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=picture_file)
    flags = parser.parse_args()
    try:
        setup, results = read_json(flags.results)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{flags.results} does not hold a benchmark's results: {error!r}")
    if not results or not all(result.is_timed for result in results):
        parser.error(f"{flags.results} holds no times to draw")
    draw(flags.picture, setup, results)


if __name__ == "__main__":
    main()
