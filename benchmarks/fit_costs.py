"""Refits the prices by which a back end chooses a convolution's algorithm (src/*/conv/costs.h).

It times every algorithm on each pass of random layers. Half of them are search.py's, and half are
like those of networks. Times are appended to a file, so a run can be stopped and resumed. One layer
in four is kept out of the fit, to judge it by.
"""

import argparse
import json
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np
from scipy.optimize import least_squares

from cost_layers import PRICE, Array, Record, read_prices

NAMED_WEIGHT = 12  # of a benchmark's layer in the fit, beside a random one


def collect(path: Path, count: int, device: ModuleType) -> list[Record]:
    with path.open("a+") as file:
        file.seek(0)
        records = [json.loads(line) for line in file]
        for index in range(records[-1]["layer"] + 1 if records else 0, count):
            for record in device.time_layer(index):
                records.append(record)
                print(json.dumps(record), file=file, flush=True)
    return records


class Timings:
    """An entry for each algorithm on each pass."""

    def __init__(self, records: list[Record], device: ModuleType) -> None:
        entries = [(i, *entry) for i, r in enumerate(records) for entry in r["seconds"].items()]
        self.passes, _, seconds = map(np.array, zip(*entries, strict=True))
        self.times, self.finished = abs(seconds) * 1e9, seconds > 0
        self.work = device.count_work([(name, records[i]) for i, name, _ in entries])
        self.overhead = device.OVERHEAD
        self.is_held_out = np.array(
            [r["layer"] % 8 >= 6 and not r.get("is_named") for r in records]
        )
        self.importance = np.array([NAMED_WEIGHT if r.get("is_named") else 1 for r in records])
        self.best = np.full(len(records), np.inf)
        np.minimum.at(self.best, self.passes, self.times)

    def fit(self) -> Array:
        """What counts most is how a pass's quick algorithms compare, not its absolute time."""
        passes, shares = self.passes, self.work / self.times[:, None]
        weights = (
            np.clip((2 * self.best[passes] / self.times) ** 2, 0.1, 1) * self.importance[passes]
        )
        units = np.maximum(shares.mean(axis=0), 1e-9)

        def errors(scaled: Array) -> Array:
            error = np.log(shares @ (scaled / units) + self.overhead / self.times)
            error = np.where(self.finished, error, np.minimum(error, 0))
            common = np.bincount(passes, error * weights) / np.bincount(passes, weights)
            weighted = np.sqrt(weights) * (error - 0.7 * common[passes])
            return np.asarray(weighted[~self.is_held_out[passes]])

        start = np.full(len(units), 0.1)
        fitted = least_squares(errors, start, bounds=(0, np.inf), loss="soft_l1", f_scale=0.3)
        return np.asarray(fitted.x / units)

    def judge(self, prices: Array) -> str:
        order = np.lexsort((self.work @ prices, self.passes))
        chosen = order[np.unique(self.passes[order], return_index=True)[1]]
        ratios = (self.times[chosen] / self.best)[self.is_held_out]
        return (
            f"on {len(ratios)} passes the choice takes {np.exp(np.log(ratios).mean()):.3f} times "
            f"the quickest's time, and over twice on {(ratios > 2).sum()}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path, help="the file of times")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--count", type=int, default=1600, help="of layers")
    parser.add_argument("--write", action="store_true", help="the new prices to prices.h")
    arguments = parser.parse_args()
    device = import_module("gpu_costs" if arguments.device == "cuda" else "cpu_costs")
    timings = Timings(collect(arguments.times, arguments.count, device), device)
    old_prices = read_prices(device.PRICES)
    prices = np.where(timings.work.any(axis=0), timings.fit().round(3), old_prices)
    print("old prices:", timings.judge(old_prices))
    print("new prices:", timings.judge(prices), prices.tolist())
    if arguments.write:
        texts = (f"{value:.3f}" for value in prices)
        device.PRICES.write_text(PRICE.sub(lambda _: next(texts), device.PRICES.read_text()))


if __name__ == "__main__":
    main()
