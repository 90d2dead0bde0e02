"""Time every feature of the package, beside an earlier release and the usual peer.

    python benchmarks/features.py [features|demanding] [--only PATTERN] [--earlier FOLDER]

FOLDER holds the earlier release, as ``pip install --no-deps --target FOLDER`` leaves it.

``workloads.py`` has the work. Each runs in a process of its own, after a tiny run that loads what
it needs. A command's time includes its start.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import workloads
from isolation import measure, peak_gigabytes
from tables import Table
from workloads import DEMANDING, FEATURES, Shape

SHAPES = {"small": Shape(90, 12, 4), "large": Shape(700, 45, 9), "10× rows": Shape(7000, 45, 9)}
WARM_UP_SHAPE = Shape(40, 6, 3)

# A run is given up after this many seconds, for a feature and for a demanding workload.
FEATURE_TIME_LIMIT = 30
DEMANDING_TIME_LIMIT = 240
# A quick run is repeated for about this many seconds, and its least time is taken.
SECONDS_OF_REPEATS = 0.3


class Timing(NamedTuple):
    seconds: float | None  # infinite if the run was given up; None if it cannot run
    peak_gigabytes: float = 0.0
    score: float | None = None
    effective_draws: float | None = None


def _give_up(*arguments: object) -> None:
    raise KeyboardInterrupt


def time_call(run: Callable[[], Any], time_limit: int) -> tuple[float, Any]:
    """Give the seconds that a call takes and its result, or infinity and None if it is too slow."""
    times = []
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(time_limit)
    try:
        while sum(times) < SECONDS_OF_REPEATS:
            start = time.perf_counter()
            result = run()
            times.append(time.perf_counter() - start)
    except KeyboardInterrupt:
        return np.inf, None
    finally:
        signal.alarm(0)
    return min(times), result


def time_in_this_process(name: str, who: str) -> tuple[str, list[Timing]]:
    """Time a workload at each of its shapes, for "sbmtl" or its "peer". Also name that peer."""
    if name in DEMANDING:
        workload, shape = DEMANDING[name]
        shapes, time_limit = [shape], DEMANDING_TIME_LIMIT
    else:
        workload = FEATURES[name]
        shapes, time_limit = list(SHAPES.values()), FEATURE_TIME_LIMIT

    timings = []
    peer_name = ""
    try:
        if not name.startswith(("sbmtl", "Gibbs")):
            warm_up = (
                workload(WARM_UP_SHAPE) if shapes[0] else workloads.fit(WARM_UP_SHAPE, "probit")
            )
            (warm_up.run_peer if who == "peer" else warm_up.run)()
        for shape in shapes:
            work = workload(shape)
            peer_name = work.peer_name
            seconds, result = time_call(work.run_peer if who == "peer" else work.run, time_limit)
            has_score = who != "peer" and work.score is not None and result is not None
            score = float(work.score(result)) if has_score else None
            timing = Timing(seconds, peak_gigabytes(), score)
            if name in DEMANDING and has_score and work.count_draws is not None:
                timing = timing._replace(effective_draws=float(work.count_draws(result)))
            timings.append(timing)
    except (TypeError, ValueError, AttributeError, subprocess.CalledProcessError):
        if who != "earlier":  # Only an earlier release may lack a feature.
            raise
    return peer_name, timings + [Timing(None)] * (len(shapes) - len(timings))


def time_in_new_process(name: str, who: str, folder: str | None = None) -> tuple[str, list[Timing]]:
    environment = {**os.environ, "MPLBACKEND": "Agg"}
    if folder:
        environment["PYTHONPATH"] = os.path.abspath(folder)
    peer_name, timings = measure(__file__, ["--child", name, who], None, environment=environment)
    return peer_name, [Timing(*timing) for timing in timings]


def seconds_cell(timing: Timing) -> str:
    if timing.seconds is None:
        return ""
    return "too slow" if np.isinf(timing.seconds) else f"{timing.seconds:.3g}"


def ratio_cell(other: Timing, ours: Timing, time_limit: int) -> str:
    """Write how many times as long another run takes."""
    if other.seconds is None or np.isinf(ours.seconds):
        return ""
    if np.isinf(other.seconds):
        return f"over {np.floor(10 * time_limit / ours.seconds) / 10:g}"
    return f"{other.seconds / ours.seconds:.2g}" if other.seconds < 99 * ours.seconds else "over 99"


def score_cell(timing: Timing) -> str:
    return "" if timing.score is None else f"{timing.score:.4f}"


def draws_per_second_cell(timing: Timing) -> str:
    if timing.effective_draws is None:
        return ""
    return f"{timing.effective_draws / timing.seconds:.0f}"


def time_all(
    name: str, earlier: str | None
) -> tuple[str, list[Timing], list[Timing], list[Timing]]:
    """Give the peer's name, and the timings of this release, the earlier one and the peer."""
    peer_name, ours = time_in_new_process(name, "sbmtl")
    absent = [Timing(None)] * len(ours)
    of_earlier = time_in_new_process(name, "earlier", earlier)[1] if earlier else absent
    of_peer = time_in_new_process(name, "peer")[1] if peer_name else absent
    return peer_name, ours, of_earlier, of_peer


def tabulate_features(names: list[str], earlier: str | None) -> None:
    columns = ("Seconds", "Peak GB", "Earlier release ÷ now", "Peer", "Peer ÷ sbmtl")
    table = Table("features", "Feature", *columns)
    for name in names:
        peer_name, ours, of_earlier, of_peer = time_all(name, earlier)
        ratios = (
            [ratio_cell(*pair, FEATURE_TIME_LIMIT) for pair in zip(others, ours, strict=True)]
            for others in (of_earlier, of_peer)
        )
        to_earlier, to_peer = ("; ".join(cells) if any(cells) else "" for cells in ratios)
        seconds = "; ".join(map(seconds_cell, ours))
        table.add(name, seconds, f"{ours[-1].peak_gigabytes:.1f}", to_earlier, peer_name, to_peer)


def tabulate_demanding(names: list[str], earlier: str | None) -> None:
    columns = ("Seconds", "Error", "Earlier release ÷ now", "Its error", "Peer", "Peer ÷ sbmtl")
    table = Table("demanding", "Work", "Shape", *columns)
    for name in names:
        peer_name, [ours], [of_earlier], [of_peer] = time_all(name, earlier)
        table.add(
            name,
            DEMANDING[name][1] or "",
            seconds_cell(ours),
            score_cell(ours),
            ratio_cell(of_earlier, ours, DEMANDING_TIME_LIMIT),
            score_cell(of_earlier),
            peer_name,
            ratio_cell(of_peer, ours, DEMANDING_TIME_LIMIT),
        )
        if ours.effective_draws is not None:
            rates = [draws_per_second_cell(timing) for timing in (ours, of_earlier)]
            Table("effective-draws", "Work", "Now", "Earlier release").add(name, *rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["features", "demanding"])
    parser.add_argument("--only", default="", metavar="PATTERN", help="that a name must match")
    parser.add_argument("--earlier", metavar="FOLDER")
    # This option is how the script calls itself in a fresh process.
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        warnings.simplefilter("ignore")
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            json.dump(time_in_this_process(*arguments.child), sys.stdout)
        return

    is_wanted = re.compile(arguments.only).search
    if "features" in arguments.parts:
        tabulate_features(list(filter(is_wanted, FEATURES)), arguments.earlier)
    if "demanding" in arguments.parts:
        tabulate_demanding(list(filter(is_wanted, DEMANDING)), arguments.earlier)


if __name__ == "__main__":
    main()
