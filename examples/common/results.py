"""Collects an experiment's curves, and writes them as a CSV file and a plot."""

import collections
import csv
import pathlib
from typing import Any

import numpy as np
from absl import flags
from matplotlib.figure import Figure

OUTPUT_DIR = flags.DEFINE_string("output_dir", "results", "Gets the CSV file and the plot.")
APPEND = flags.DEFINE_bool("append", False, "Keep the other curves of an earlier run.")
SEED = flags.DEFINE_integer("seed", 0, "The first seed.", lower_bound=0)
SEEDS = flags.DEFINE_integer("seeds", 1, "How many seeds to run.", lower_bound=1)


def seeds() -> range:
    return range(SEED.value, SEED.value + SEEDS.value)


class Results:
    def __init__(self, name: str) -> None:
        self._path = pathlib.Path(OUTPUT_DIR.value).expanduser() / f"{name}.csv"
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # panel → curve → seed → (x, y)
        self._panels: dict[str, dict[str, dict[int, list[tuple[float, float]]]]] = (
            collections.defaultdict(lambda: collections.defaultdict(dict))
        )
        if APPEND.value and self._path.exists():
            for panel, curve, seed, x, y in list(csv.reader(self._path.open(encoding="utf-8")))[1:]:
                self._panels[panel][curve].setdefault(int(seed), []).append((float(x), float(y)))

    def add(self, panel: str, curve: str, seed: int, x: Any, y: Any) -> None:
        self._panels[panel][curve][seed] = list(zip(map(float, x), map(float, y), strict=True))
        print(f"{panel} | {curve} | seed {seed}: {float(y[-1]):.4g}", flush=True)

    def write(self, xlabel: str, ylabel: str = "", **axes: Any) -> None:
        """Plots the mean over seeds in a band from least to greatest. `axes` go to matplotlib."""
        with self._path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["panel", "curve", "seed", "x", "y"])
            for panel, curves in self._panels.items():
                for curve, runs in curves.items():
                    for seed, points in runs.items():
                        writer.writerows((panel, curve, seed, x, f"{y:.6g}") for x, y in points)

        figure = Figure(figsize=(5 * len(self._panels), 4.6), layout="constrained")
        plots = figure.subplots(1, len(self._panels), squeeze=False)[0]
        print("\nLast value: mean (least to greatest over seeds)")
        for plot, (panel, curves) in zip(plots, self._panels.items(), strict=True):
            for curve, runs in curves.items():
                x, y = np.array(list(runs.values())).transpose(2, 0, 1)
                (line,) = plot.plot(x[0], y.mean(0), marker="." * (x.shape[1] < 30), label=curve)
                plot.fill_between(x[0], y.min(0), y.max(0), color=line.get_color(), alpha=0.15)
                last = y[:, -1]
                print(
                    f"{panel} | {curve}: {last.mean():.4g} ({last.min():.4g} to {last.max():.4g})"
                )
            plot.set(title=panel, xlabel=xlabel, ylabel=ylabel, **axes)
            plot.legend(fontsize="small", ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.15))
        figure.savefig(self._path.with_suffix(".png"), dpi=80)
        print(f"Wrote {self._path} and {self._path.with_suffix('.png')}")
