"""Runs `agency map` on 500,000 rows, between two runs on 50,000, and compares time and peak memory."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from run import HERE, started

SMALL, LARGE = 50_000, 500_000


def measure(rows, port):
    """Return the seconds, the CPU seconds and the peak resident size of one run."""
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "reviews.csv"), Path(folder, "answers.jsonl")
        with source.open("w") as file:
            file.write("id,review\n")
            file.writelines(
                f'{number},"Order {number} came late, but it works well."\n' for number in range(rows)
            )
        command = [sys.executable, "-m", "agency", "map", source, "--prompt", "Rate this: {{ review }}"]
        command += ["--out", out, "--model", "openai:gpt-6-luna", "--base-url", f"http://127.0.0.1:{port}/v1"]
        start = time.perf_counter()
        with started(*command) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        assert status == 0
        with out.open() as file:
            for number, record in zip(range(1, rows + 1), map(json.loads, file), strict=True):
                assert record["key"] == number
                assert record["value"].startswith("w0 ")
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss


def main():
    with started(sys.executable, HERE / "server.py") as server:
        port = server.stdout.readline().strip()
        before, large, after = (measure(rows, port) for rows in (SMALL, LARGE, SMALL))
    seconds, cpu, memory = (large[n] / mean([before[n], after[n]]) for n in range(3))
    print(f"{LARGE:,} rows against {SMALL:,}:")
    print(f"{seconds:.1f}x the time, and {cpu:.1f}x the CPU time")
    print(f"{memory:.2f}x the peak memory")
    print(f"For scale: {before[0]:.0f} s, {large[0]:.0f} s and {after[0]:.0f} s, and {large[2] >> 10} MB.")


if __name__ == "__main__":
    main()
