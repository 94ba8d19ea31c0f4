"""Turns measurements into tables and a chart. A ratio is the median of the ratios within each round."""

import os
import platform
import re
from statistics import median

FRAMEWORKS = ["pydantic-ai", "openai-agents", "LangChain", "LiteLLM"]
CHAT = ["aiohttp", "SDK's transport alone", "agency", "openai SDK on aiohttp", "openai SDK", *FRAMEWORKS]
# The title, the most against the SDK, and the least speed-up on the best framework.
WORKLOADS = {
    "short": ("One short message", 1.0, 2),
    "history": ("A 200-message history", 0.4, 4),
    "stream": ("A stream of 500 chunks", 0.6, 4),
    "fleet": ("1,000 agents, 3 turns each", 0.3, 3),
}
# The most against bare aiohttp, on every format.
OVER_THE_FLOOR = {"short": 2.2, "history": 1.5, "stream": 1.5, "fleet": 1.6}
FORMATS = {
    "Chat Completions": "",
    "Responses": ", Responses",
    "Anthropic": ", Anthropic",
    "Gemini": ", Gemini",
}


def ratio(rounds, name, other):
    return median(a["seconds"] / b["seconds"] for a, b in zip(rounds[name], rounds[other], strict=True))


def verdict(met):
    return "met" if met else "**missed**"


def table(heading, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [heading, ["---"] * len(heading), *rows])


def floors(results):
    rows = []
    for name, suffix in FORMATS.items():
        rows.append([name])
        for workload, most in OVER_THE_FLOOR.items():
            times = ratio(results[workload], f"agency{suffix}", f"aiohttp{suffix}")
            rows[-1].append(f"{times:.2f}x" + ("" if times <= most else " **missed**"))
    rows.append(["Target, at most", *(f"{most}x" for most in OVER_THE_FLOOR.values())])
    return table(["Against bare aiohttp", "Short", "History", "Stream", "1,000 agents"], rows)


def targets(results):
    rows = []
    for workload, (title, most, least) in WORKLOADS.items():
        rounds = results[workload]
        sdk = ratio(rounds, "agency", "openai SDK")
        speed_up, best = min((ratio(rounds, name, "agency"), name) for name in FRAMEWORKS)
        against_sdk = f"{sdk:.2f}x (at most {most}: {verdict(sdk <= most)})"
        rows.append(
            [
                title,
                against_sdk,
                f"{speed_up:.1f}x faster than {best} (at least {least}: {verdict(speed_up >= least)})",
            ]
        )
    return table(["Workload", "Against the SDK's typed call", "Against the best framework"], rows)


def everyone(results):
    rows = []
    for name in CHAT:
        fleets = results["fleet"][name]
        cells = [f"{ratio(results[workload], name, 'agency'):.2f}" for workload in WORKLOADS]
        peak = fleets[-1]["peak"] / results["fleet"]["agency"][-1]["peak"]
        failures = sum(fleet["failures"] for fleet in fleets)
        rows.append([f"{name} {fleets[0]['version']}", *cells, f"{peak:.2f}", str(failures)])
    return table(
        ["Relative to agency", "Short", "History", "Stream", "1,000 agents", "Peak memory", "Failed agents"],
        rows,
    )


def other_formats(results):
    pairs = {"Responses": "openai SDK, Responses", "Anthropic": "anthropic SDK"}
    rows = [
        [name, *(f"{ratio(results[workload], f'agency, {name}', sdk):.2f}x" for workload in WORKLOADS)]
        for name, sdk in pairs.items()
    ]
    return table(["Against that SDK's typed call", "Short", "History", "Stream", "1,000 agents"], rows)


def the_rest(results):
    seconds = median(result["seconds"] for result in results["import"]["agency"])
    import_ratio = ratio(results["import"], "agency", "agency, released")
    added = ratio(results["short"], "agency, wrapped", "agency") - 1
    since_release = ratio(results["release"], "agency", "agency, released") - 1
    growth = median(big["seconds"] / small["seconds"] for small, big in results["scale"])
    failures = sum(big["failures"] for _, big in results["scale"])
    peaks, lost = results["endurance"]["peaks"], results["endurance"]["failures"]
    level = peaks[-1] / peaks[1]
    loops = {name: ratio(results["tools"], name, "agency") for name in ("pydantic-ai", "openai-agents")}
    rows = [
        [
            "A turn of 20 tool steps",
            ", ".join(f"{times:.1f}x cheaper than {name}" for name, times in loops.items()),
            f"at least 4x: {verdict(min(loops.values()) >= 4)}",
        ],
        [
            "`import agency`",
            f"{seconds:.3f} s, {import_ratio:.2f}x release 0.1.0",
            f"under 0.1 s: {verdict(seconds < 0.1)}",
        ],
        [
            "Three wrappers on a short call that misses",
            f"{added:+.0%}",
            f"under 25%: {verdict(added < 0.25)}",
        ],
        [
            "A short call against release 0.1.0",
            f"{since_release:+.0%}",
            f"at most 10%: {verdict(since_release <= 0.1)}",
        ],
        [
            "10,000 agents against 1,000",
            f"{growth:.1f}x, {failures} failed",
            f"at most 12x, none failed: {verdict(growth <= 12 and not failures)}",
        ],
        [
            "Peak memory after 100,000 turns against 20,000",
            f"{level:.2f}x, {lost} failed",
            f"level, within 5%: {verdict(level <= 1.05 and not lost)}",
        ],
    ]
    return table(["Measure", "Result", "Target"], rows)


def tables(results):
    call = median(result["seconds"] for result in results["short"]["agency"]) * 1000
    fleet = median(result["seconds"] for result in results["fleet"]["agency"])
    peak = results["fleet"]["agency"][-1]["peak"]
    rounds, fleet_rounds = len(results["short"]["agency"]), len(results["fleet"]["agency"])
    scale = (
        f"Measured on {platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python "
        f"{platform.python_version()}, in {rounds} rounds of each CPU workload and {fleet_rounds} "
        f"of the agents. For scale, agency took {call:.2f} ms of CPU for a short call "
        f"and {fleet:.1f} s for the 1,000 agents, and peaked at {peak:.0f} MB."
    )
    return "\n\n".join(
        [
            floors(results),
            targets(results),
            everyone(results),
            other_formats(results),
            the_rest(results),
            scale,
        ]
    )


def write(results, docs):
    from matplotlib.figure import Figure

    page = docs / "performance.md"
    marked = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end -->)", re.DOTALL)
    page.write_text(marked.sub(lambda _: f"\n{tables(results)}\n\n", page.read_text()))

    figure = Figure(figsize=(10.5, 5), layout="constrained")
    for axes, (workload, (title, _, _)) in zip(figure.subplots(2, 2).flat, WORKLOADS.items(), strict=True):
        ratios = [ratio(results[workload], name, "agency") for name in CHAT]
        bars = axes.barh(CHAT, ratios, color=["#3f51b5" if name == "agency" else "#b0bec5" for name in CHAT])
        axes.bar_label(bars, fmt="%.1fx", padding=3)
        axes.set_title(f"{title} ({'wall' if workload == 'fleet' else 'CPU'} time)", loc="left", fontsize=11)
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(docs / "pictures/performance.png", dpi=110, metadata={"Software": None})
