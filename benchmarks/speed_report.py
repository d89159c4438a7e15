"""The figures of one run of `speed.py`, as Markdown tables and a plot."""

from statistics import median

from benchmarks.workloads import TITLES, table

WAYS = {
    "authors": "Authors' code",
    "bfloat16": "Authors' code, bfloat16",
    "onnx": "ONNX Runtime, float32",
    "openvino": "OpenVINO, float32",
    "openvino_bfloat16": "OpenVINO, bfloat16",
    "onnx_int8": "ONNX Runtime, dynamic int8",
    "baseline": "ainode at {baseline}",
    "node": "ainode",
    "basic": "ainode, `BasicBatcher`",
    "int8": "ainode, `--precision int8`",
}


def markdown(run):
    results = [result for ways in run["models"].values() for result in ways.values()]
    rates = {
        a["precision"]: [b["load"]["ceiling"] for b in results if a["precision"] == b["precision"]] for a in results
    }
    ceilings = ", ".join(f"{median(found):.0f} at {precision}" for precision, found in sorted(rates.items()))
    parts = [
        f"{run['processor']}, {run['cores']} cores, torch {run['torch']}.\n"
        f"Ceilings: {run['gb_per_s']:.0f} GB/s from memory; GFLOP/s: {ceilings}.\n",
    ]
    if "chronos2" in run["models"]:
        parts.append(f"Chronos-2 ran on windows of {run['series']}.\n")
    if run["models"]:
        parts += [_comparison(run), _gains(run), _batching(run)]
    if "start" in run:
        parts.append(_start(run["start"]))
    if "serving" in run:
        parts += _serving(run["serving"])
    if sql := run.get("sql"):
        parts.append(f"SQL was not run: {sql['error']}." if "error" in sql else _sql(sql))
    return "\n".join(parts)


def _comparison(run):
    rows = []
    for model, results in run["models"].items():
        base = results.get("authors", results["node"])
        for way in filter(results.get, WAYS):
            one, load, batch = (results[way][key] for key in ("one", "load", "batch"))
            rows.append(
                [
                    TITLES[model],
                    WAYS[way].format(**run),
                    f"{one['p50_ms']:.1f} / {one['p99_ms']:.1f}",
                    f"{base['one']['p50_ms'] / one['p50_ms']:.1f}x",
                    f"{load['per_s']:.1f}" + (f" (batch {batch})" if batch else ""),
                    f"{load['per_s'] / base['load']['per_s']:.1f}x",
                    f"{load['p50_ms']:.0f} / {load['p99_ms']:.0f}",
                    f"{load['share']:.0%}",
                    f"{results[way]['peak_mib']:.0f}",
                ]
            )
    header = ["Model", "Run by", "One call, p50 / p99 ms", "Speed-up", "Under load, series/s", "Speed-up"]
    return table([*header, "p50 / p99 ms", "Of the ceiling", "Peak MiB"], rows)


def _gains(run):
    """ainode at its default precision, against each rival. Of several, the fastest in that column counts."""
    rivals = {
        "The faster float32 peer": ("onnx", "openvino"),
        "OpenVINO's bfloat16": ("openvino_bfloat16",),
        "ONNX Runtime's int8": ("onnx_int8",),
        f"ainode at {run['baseline']}": ("baseline",),
    }
    rows = []
    for model, results in run["models"].items():
        ours = results["node"]
        for title, ways in rivals.items():
            if theirs := [results[way] for way in ways if way in results]:
                one = min(each["one"]["p50_ms"] for each in theirs) / ours["one"]["p50_ms"]
                load = ours["load"]["per_s"] / max(each["load"]["per_s"] for each in theirs)
                rows.append([TITLES[model], ours["precision"], title, f"{one:.2f}x", f"{load:.2f}x"])
    return table(["Model", "Precision", "Against", "One call", "Under load"], rows) if rows else ""


def _start(result):
    command_s, torch_s = result["command_s"], result["torch_s"]
    row = [f"{command_s:.2f} s", f"{torch_s:.2f} s", f"{command_s - torch_s:+.2f} s", f"{command_s / torch_s:.2f}x"]
    return table(["The README's first command, warm", "`import torch`", "Difference", "Ratio"], [row])


def _batching(run):
    rows = []
    for model, results in run["models"].items():
        kept = [
            f"{each['mixed']['tokens_per_s'] / each['load']['tokens_per_s']:.0%}" if "mixed" in each else ""
            for each in (results["node"], results.get("basic", {}))
        ]
        outside = [f"{results[way]['one']['outside_ms']:.2f}" if way in results else "" for way in ("node", "baseline")]
        rows.append([TITLES[model], *kept, *outside])
    header = ["Model", "Mixed shapes keep, of tokens/s", "With `BasicBatcher`", "Outside the model, ms a call"]
    return table([*header, f"The same at {run['baseline']}"], rows)


def _serving(results):
    title, fronts = TITLES[results["model"]], results["front_ends_ms"]
    facts = [
        ["Both ports answer, after the start", f"{results['ports_s']:.2f} s"],
        [f"The first {title} forecast is back", f"{results['first_forecast_s']:.1f} s"],
        ["Processor time while idle, of one core", f"{results['idle_share']:.2%}"],
        [
            "A repeated query from the result cache, p50 / p99",
            "{p50_ms:.2f} / {p99_ms:.2f} ms".format(**results["cached_ms"]),
        ],
        ["A call on the tiny Timer-XL over Thrift / HTTP", f"{fronts['thrift']:.2f} / {fronts['http']:.2f} ms"],
    ]
    large = [
        [
            f"{each['series']:,}",
            f"{each['seconds']:.1f}",
            f"{each['node_mib']:.0f} / {each['pool_mib']:.0f}",
            f"{each['step_ms']:.0f}",
            "{p50_ms:.0f} / {p99_ms:.0f}".format(**each["single"]),
        ]
        for each in results["large"]
    ]
    header = [
        f"{title} series in a request",
        "Seconds",
        "Node / pool MiB",
        "Mean step, ms",
        "One more series, p50 / p99 ms",
    ]
    return [table(["Around the models", "Measured"], facts), table(header, large)]


def _sql(result):
    each_ms = 1e3 * result["seconds"] / result["series"]
    what = f"{TITLES[result['model']]}, {result['series']} series, {result['how']}"
    return table(
        [f"Through IoTDB {result['version']}", "Seconds", "ms a series"],
        [[what, f"{result['seconds']:.2f}", f"{each_ms:.1f}"]],
    )


def plot(run, file):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), dpi=110, layout="constrained")
    bars = {"authors": "#a8adb5", "node": "#1f6feb", "int8": "#9ec5fe"}
    bars = {way: colour for way, colour in bars.items() if any(way in each for each in run["models"].values())}
    panels = (("one", "One call, 512 → 96", lambda r: 1 / r["p50_ms"]), ("load", "Under load", lambda r: r["per_s"]))
    for axes, (kind, title, speed) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        for offset, (way, colour) in enumerate(bars.items()):
            shown = [(row, each) for row, each in enumerate(run["models"].values()) if way in each]
            gains = [speed(each[way][kind]) / speed(each["authors"][kind]) for _, each in shown]
            places = [row + 0.27 * (offset - (len(bars) - 1) / 2) for row, _ in shown]
            axes.bar_label(
                axes.barh(places, gains, 0.25, color=colour, label=WAYS[way].replace("`", "")), fmt="%.1fx", padding=3
            )
        axes.set(
            title=title, xticks=[], yticks=range(len(run["models"])), yticklabels=[TITLES[m] for m in run["models"]]
        )
        axes.margins(x=0.12)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"Speed against the models' own code: {run['cores']} cores of {run['processor']}", fontsize=10)
    figure.savefig(file)
