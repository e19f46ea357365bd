"""Turns run.py's JSON into the manual's tables of step speed-ups, and optionally a chart."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from report import Row, Timing
from suites import MODES

# Values by label, then by mode.
Cells = dict[str, dict[str, list[Timing]]]


def read_rows(path: Path) -> tuple[str, list[Row]]:
    record = json.loads(path.read_text())
    rows = [Row(**fields) for fields in record["rows"]]
    for row, fields in zip(rows, record["rows"], strict=True):
        if row.failures:
            raise SystemExit(f"{row.case} {row.mode} failed: {row.failures[0]}")
        row.timings = {name: Timing(**timing) for name, timing in fields["timings"].items()}
    return record["environment"]["processor"], rows


def collect(rows: list[Row], by_class: bool) -> Cells:
    cells: Cells = defaultdict(lambda: defaultdict(list))
    for row in rows:
        timing = row.timings.get("step", row.timings["forward"])
        for label in (row.classes if by_class else [row.case]) if timing.speed_up else []:
            cells[label][row.mode].append(timing)
    return cells


def speed_up(timings: list[Timing]) -> float:
    return geometric_mean(timing.speed_up or 0 for timing in timings)


def modes_in(cells: Cells) -> list[str]:
    return [mode for mode in MODES if any(mode in by_mode for by_mode in cells.values())]


def table(cells: Cells, with_times: bool) -> str:
    def cell(timings: list[Timing] | None) -> str:
        if not timings:
            return ""
        return f"{speed_up(timings):.2f}" + f" ({timings[0].ours_us:.0f})" * with_times

    modes = modes_in(cells)
    lines = [["", *modes], ["---", *["--:"] * len(modes)]]
    lines += [[label, *(cell(row.get(mode)) for mode in modes)] for label, row in cells.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(cells: Cells, processor: str, path: Path) -> None:
    figure = Figure(figsize=(8, 1.2 + 0.22 * len(cells)), layout="constrained")
    axes = figure.subplots()
    for mode, marker in zip(modes_in(cells), "osD^v<>PX*", strict=False):
        points = [(speed_up(row[mode]), y) for y, row in enumerate(cells.values()) if mode in row]
        speed_ups, places = zip(*points, strict=True)
        axes.scatter(speed_ups, places, s=22, marker=marker, label=mode, zorder=2)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(cells)), list(cells), fontsize=8)
    axes.set(ylim=(len(cells) - 0.5, -0.5), xlabel="PyTorch's step time over pyconv's")
    axes.set_title(processor)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--chart", type=Path, help="draw the workloads suite to this image")
    arguments = parser.parse_args()
    processor, rows = read_rows(arguments.results)
    for suite in dict.fromkeys(row.suite for row in rows):
        own = [row for row in rows if row.suite == suite]
        print(f"### {suite}\n\n{table(collect(own, True), False)}\n")
        print(table(collect(own, False), True), end="\n\n")
        if arguments.chart and suite == "workloads":
            draw(collect(own, False), processor, arguments.chart)


if __name__ == "__main__":
    main()
