"""Draw mean test accuracy against time from the results of accuracy.py.

The means are over the tasks on which every recipe was measured.

    python benchmarks/plot.py results.jsonl accuracy-against-time.png
"""

import sys
from pathlib import Path
from statistics import mean

import matplotlib.pyplot as plt
from accuracy import PEERS, average_seeds
from matplotlib.ticker import LogLocator

LABELS = {
    "fastai": "fastai defaults\nResNet-18",
    "tuned": "tuned timm script\nResNet-18",
    "probe": "probe script\nDINOv2-small",
    "tuned-dinov2": "tuned script\nDINOv2-small",
    "frozen": "frozen\nResNet-18",
    "default": "frozen (the default)\nDINOv2-small",
    "auto": "frozen\nbackbone: auto",
    "finetune": "finetune.yaml\nResNet-18",
    "best": "best.yaml",
}


def main() -> None:
    accuracies, times = (average_seeds(Path(sys.argv[1]), field) for field in ("acc", "fit_s"))
    tasks = sorted(set.intersection(*map(set, accuracies.values())))
    if not tasks:
        sys.exit("No task has a result for every recipe.")
    figure, axes = plt.subplots(figsize=(7.5, 4.4), layout="constrained")
    for tool, scores in accuracies.items():
        point = mean(times[tool][task] for task in tasks), 100 * mean(scores[task] for task in tasks)
        colour = "dimgrey" if tool in PEERS else "tab:blue"
        axes.scatter(*point, color=colour, marker="s" if tool in PEERS else "o", zorder=2)
        label = LABELS.get(tool, tool)
        axes.annotate(label, point, (0, -8), textcoords="offset points", ha="center", va="top", color=colour, size=9)
    axes.set(xscale="log", xlabel="seconds to fit", ylabel="mean test accuracy, %", title=", ".join(tasks))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.margins(x=0.15, y=0.15)
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(sys.argv[2], dpi=110)


if __name__ == "__main__":
    main()
