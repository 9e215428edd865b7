"""Turns the medians of a run into a table and a chart."""

from matplotlib.figure import Figure

FIGURES = ("front_us", "total_us", "p50_ms")
NAMES = {"tailrace": "Tailrace", "smg": "SMG", "dynamo": "Dynamo"}
PEERS = ("smg", "dynamo")


def table(results):
    """Markdown. `results` maps a test to a target to its medians."""
    names = list(next(iter(results.values())))
    lines = [
        "| Test | Figure | "
        + " | ".join(NAMES.get(name, name) for name in names)
        + " | Tailrace / best peer |"
    ]
    lines.append("|---|---|" + "--:|" * (len(names) + 1))
    for test, targets in results.items():
        for figure in FIGURES:
            values = {name: medians[figure] for name, medians in targets.items() if figure in medians}
            peers = [values[name] for name in PEERS if name in values]
            if peers and "tailrace" in values:
                cells = [f"`{test}`", f"`{figure}`", *values.values()]
                lines.append(f"| {' | '.join(map(str, cells))} | {values['tailrace'] / min(peers):.2f} |")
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
