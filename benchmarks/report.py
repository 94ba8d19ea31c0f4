"""Turns measurements into tables and a chart. A ratio is the median of the ratios within each round."""

import os
import platform
import re
from collections import Counter
from statistics import median

FRAMEWORKS = ["pydantic-ai", "openai-agents", "LangChain", "LiteLLM"]
CHAT = ["aiohttp", "SDK's transport alone", "agency", "openai SDK on aiohttp", "openai SDK", *FRAMEWORKS]
WORKLOADS = {
    "short": "One short message",
    "history": "A 200-message history",
    "stream": "A stream of 500 chunks",
    "fleet": "1,000 agents, 3 turns each",
}
COLUMNS = ["Short", "History", "Stream", "1,000 agents"]
TARGETS = {"short": 1.8, "history": 1.3, "stream": 1.25, "fleet": 1.6}  # Times bare aiohttp, on every format.
PRODUCTION_TARGET = 3.0  # Times a short call with no wrapper.
LOGGED_TARGET = 1.5
CAUSES_SHOWN = 3  # For each contender.
FORMATS = {
    "Chat Completions": "",
    "Responses": ", Responses",
    "Anthropic": ", Anthropic",
    "Gemini": ", Gemini",
}


def ratio(rounds, name, other):
    return median(a["seconds"] / b["seconds"] for a, b in zip(rounds[name], rounds[other], strict=True))


def table(heading, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [heading, ["---"] * len(heading), *rows])


def failures(runs):
    """Count the failed agents of these runs, by cause."""
    return sum((Counter(run["failures"]) for run in runs), Counter())


def why_agents_failed(runs_by_name):
    """Return a table of each contender's commonest causes of failure."""
    rows = []
    for name, runs in runs_by_name.items():
        causes = failures(runs).most_common()
        for cause, count in causes[:CAUSES_SHOWN]:
            rows.append([name, f"{count:,}", f"`{re.sub('[`|]', ' ', cause)}`"])
        if others := sum(count for _, count in causes[CAUSES_SHOWN:]):
            rows.append([name, f"{others:,}", "Other causes"])
    return table(["Contender", "Failed agents", "Why"], rows) if rows else "No agent failed."


def verdict(times, target):
    return f"{times:.2f}x" if round(times, 2) <= target else f"{times:.2f}x, **missed**"


def targets(results):
    """Return the tables of the figures that have a target."""
    rows = [["Target, at most", *(f"{TARGETS[workload]:.2f}x" for workload in WORKLOADS)]]
    for name, suffix in FORMATS.items():
        pair = f"agency{suffix}", f"aiohttp{suffix}"
        cells = {load: verdict(ratio(results[load], *pair), TARGETS[load]) for load in WORKLOADS}
        if failed := sum(failures(results["fleet"][each]).total() for each in pair):
            cells["fleet"] = f"**missed**: {failed} agents failed"  # A failure may be quicker than a call.
        rows.append([name, *cells.values()])
    stacks = [
        ("The stack of [Production](production.md)", "agency, production", PRODUCTION_TARGET),
        ("[`Logged`](log.md), with its thread", "agency, logged", LOGGED_TARGET),
    ]
    stack_rows = [
        [title, f"{target:.2f}x", verdict(ratio(results["short"], name, "agency"), target)]
        for title, name, target in stacks
    ]
    return "\n\n".join(
        [
            table(["Time against bare aiohttp", *COLUMNS], rows),
            table(["CPU time against a bare provider", "Target, at most", "Short"], stack_rows),
        ]
    )


def headlines(results):
    """Return the README's summary of the comparison."""
    rows = []
    for workload, title in WORKLOADS.items():
        rounds = results[workload]
        speed_up, best = min((ratio(rounds, name, "agency"), name) for name in FRAMEWORKS)
        rows.append(
            [title, f"{ratio(rounds, 'agency', 'openai SDK'):.2f}x", f"{speed_up:.1f}x faster than {best}"]
        )
    return table(["Workload", "Time against the OpenAI SDK", "Against the best framework"], rows)


def everyone(results):
    rows = []
    for name in CHAT:
        fleets = results["fleet"][name]
        cells = [f"{ratio(results[workload], name, 'agency'):.2f}" for workload in WORKLOADS]
        peak = fleets[-1]["peak"] / results["fleet"]["agency"][-1]["peak"]
        # An editable install of agency keeps the version number that it had when it was installed.
        label = name if name == "agency" else f"{name} {fleets[0]['version']}"
        rows.append([label, *cells, f"{peak:.2f}", f"{failures(fleets).total():,}"])
    return table(["Relative to agency", *COLUMNS, "Peak memory", "Failed agents"], rows)


def other_formats(results):
    pairs = {"Responses": "openai SDK, Responses", "Anthropic": "anthropic SDK"}
    rows = [
        [name, *(f"{ratio(results[workload], f'agency, {name}', sdk):.2f}x" for workload in WORKLOADS)]
        for name, sdk in pairs.items()
    ]
    return table(["Time against the vendor's SDK", *COLUMNS], rows)


def the_rest(results):
    added = ratio(results["short"], "agency, wrapped", "agency") - 1
    growth = median(big["seconds"] / small["seconds"] for small, big in results["scale"])
    peaks = results["endurance"]["peaks"]
    level = peaks[-1] / peaks[1]
    loops = {name: ratio(results["tools"], name, "agency") for name in ("pydantic-ai", "openai-agents")}
    rows = {
        "A turn of 20 tool steps": ", ".join(
            f"{times:.1f}x faster than {name}" for name, times in loops.items()
        ),
        "`import agency`": f"{median(results['import']):.2f} s",
        "Three wrappers on a short call that misses the cache": f"{added:+.0%}",
        "10,000 agents against 1,000": f"{growth:.1f}x the time",
        "Peak memory after 100,000 turns against 20,000": f"{level:.2f}x",
    }
    return table(["Measure", "Result"], rows.items())


def tables(results):
    call = median(result["seconds"] for result in results["short"]["agency"]) * 1000
    fleet = median(result["seconds"] for result in results["fleet"]["agency"])
    peak = results["fleet"]["agency"][-1]["peak"]
    rounds, fleet_rounds = len(results["short"]["agency"]), len(results["fleet"]["agency"])
    many_agents = results["fleet"] | {
        "agency, 1,000 and 10,000 agents": [run for pair in results["scale"] for run in pair],
        "agency, 100,000 turns": [results["endurance"]],
    }
    scale = (
        f"Measured on {platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python "
        f"{platform.python_version()}, in {rounds} rounds of each CPU workload and {fleet_rounds} "
        f"of the agents. For scale, agency took {call:.2f} ms of CPU for a short call "
        f"and {fleet:.1f} s for the 1,000 agents, and peaked at {peak:.0f} MB."
    )
    return "\n\n".join(
        [
            scale,
            "## Beside SDKs and frameworks",
            "Time and memory on Chat Completions, where `agency` is 1. Lower is better.",
            everyone(results),
            "## On each format",
            other_formats(results),
            targets(results),
            "## Tools, wrappers and scale",
            the_rest(results),
            "## Failed agents",
            why_agents_failed(many_agents),
        ]
    )


def write(results, docs):
    from matplotlib.figure import Figure

    page = docs / "performance.md"
    marked = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end -->)", re.DOTALL)
    page.write_text(marked.sub(lambda _: f"\n{tables(results)}\n\n", page.read_text()))

    figure = Figure(figsize=(10.5, 5), layout="constrained")
    for axes, (workload, title) in zip(figure.subplots(2, 2).flat, WORKLOADS.items(), strict=True):
        ratios = [ratio(results[workload], name, "agency") for name in CHAT]
        bars = axes.barh(CHAT, ratios, color=["#3f51b5" if name == "agency" else "#b0bec5" for name in CHAT])
        axes.bar_label(bars, fmt="%.1fx", padding=3)
        axes.set_title(f"{title} ({'wall' if workload == 'fleet' else 'CPU'} time)", loc="left", fontsize=11)
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(docs / "pictures/performance.png", dpi=110, metadata={"Software": None})
