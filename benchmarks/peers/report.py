"""Turns the medians of a run into a table and a chart."""

from matplotlib.figure import Figure

FIGURES = ("front_us", "total_us", "gap_p99_ms", "p50_ms")
NAMES = {"tailrace": "Tailrace", "smg": "SMG", "dynamo": "Dynamo", "vllm": "vLLM"}
RATIOS = {"Tailrace / vLLM": ("vllm",), "Tailrace / the better of SMG and Dynamo": ("smg", "dynamo")}


def ratio(values, peers):
    best = min((values[name] for name in peers if name in values), default=0)
    return f"{values['tailrace'] / best:.2f}" if best and "tailrace" in values else ""


def table(results):
    """Markdown. `results` maps a test to a target to its medians."""
    columns = [*(NAMES.get(name, name) for name in next(iter(results.values()))), *RATIOS]
    lines = [f"| Test | Figure | {' | '.join(columns)} |", "|---|---|" + "--:|" * len(columns)]
    for test, targets in results.items():
        for figure in FIGURES:
            values = {name: medians[figure] for name, medians in targets.items() if figure in medians}
            if values:
                ratios = [ratio(values, peers) for peers in RATIOS.values()]
                cells = [f"`{test}`", f"`{figure}`", *values.values(), *ratios]
                lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def chart(results, path):
    plain = {
        int(test.split("-")[1]): targets for test, targets in results.items() if test.startswith("plain-")
    }
    streams = sorted(plain)
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    titles = {
        "front_us": "All but the engine (for Tailrace, with Kafka)",
        "total_us": "With the engine's process",
    }
    for axes, (key, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        for name in plain[streams[0]]:
            axes.plot(
                streams,
                [plain[count][name][key] for count in streams],
                marker="o",
                label=NAMES.get(name, name),
            )
        axes.set(xscale="log", title=title, xlabel="Streams, at 50 tokens/s each", ylabel="CPU µs per token")
        axes.set_xticks(streams, map(str, streams))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.label_outer()
    axes.set_ylim(bottom=0)
    axes.legend()
    figure.savefig(path, dpi=110)
