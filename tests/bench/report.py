"""Interleaved sampling, and the table of results."""

import os
import platform
import re
import sqlite3
import statistics
import time
from pathlib import Path

_LINE = "{:<12} {:<46} {:>14} {:>14} {:>6}  {:<12} {:<5} {}"


def timed(work, *arguments):
    """Milliseconds."""
    began = time.perf_counter()
    work(*arguments)
    return (time.perf_counter() - began) * 1000


def rested(work, *arguments):
    """Milliseconds, after the pause in which a model thinks and a server tidies up."""
    time.sleep(0.1)
    return timed(work, *arguments)


def interleaved(samplers, rounds, block=1, warm_up=1):
    """Each sampler's median. They take turns of `block` samples, in an order that rotates."""
    names = list(samplers)
    for name in names * warm_up:
        samplers[name]()
    samples = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name] += [samplers[name]() for _ in range(block)]
    return {name: statistics.median(values) for name, values in samples.items()}


def versus(work, figures, unit, *, at_most=None, at_least=None, note=""):
    """The first figure against the best of the others. The target is on their ratio."""
    (_, ours), *others = figures.items()
    others.sort(key=lambda other: other[1], reverse=unit.endswith("/s"))
    (name, theirs), *rest = others
    ratio = ours / theirs
    notes = [name, *(f"{other} {_amount(value, unit)}" for other, value in rest), note]
    figures = (_amount(ours, unit), _amount(theirs, unit), f"{ratio:.2f}")
    return (work, *figures, *_judged(ratio, "x", at_most, at_least), "; ".join(filter(None, notes)))


def alone(work, value, unit, *, at_most=None, at_least=None, note=""):
    return (work, _amount(value, unit), "", "", *_judged(value, unit, at_most, at_least), note)


def added(work, figures, unit, *, at_most):
    """What the first of two figures adds to the second."""
    note = ", ".join(f"{name} {_amount(value, unit)}" for name, value in figures.items())
    with_it, without = figures.values()
    return alone(work, with_it - without, unit, at_most=at_most, note=note)


def print_header(disk, sandbox, quick):
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    print(
        f"{processor[1] if processor else platform.machine()}, "
        f"{len(os.sched_getaffinity(0))} cores, {memory_gib:.0f} GiB, {disk}, "
        f"Linux {platform.release()}, load {os.getloadavg()[0]:.1f}\n"
        f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, sandbox {sandbox}\n"
        f"{'A quick run, too short to quote.' if quick else 'Figures are medians.'}\n"
    )
    print_row("section", ("work", "ours", "theirs", "ratio", "target", "", "notes"))


def print_row(section, row):
    print(_LINE.format(section, *row).rstrip(), flush=True)


def file_system(path):
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    holding = [mount for mount in reversed(mounts) if path.is_relative_to(mount[1])]
    return max(holding, key=lambda mount: len(mount[1]))[2]


def _amount(value, unit):
    digits = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return f"{value:,.{digits}f} {unit}".rstrip()


def _judged(value, unit, at_most, at_least):
    if at_most is not None:
        return f"<= {at_most:g} {unit}", "met" if value <= at_most else "MISS"
    if at_least is not None:
        return f">= {at_least:g} {unit}", "met" if value >= at_least else "MISS"
    return "", ""
