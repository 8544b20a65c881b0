"""Draw mean test accuracy against time from the results of accuracy.py.

python benchmarks/plot.py results.jsonl docs/accuracy-against-time.png
"""

import json
import sys
from pathlib import Path
from statistics import mean

import matplotlib.pyplot as plt
from accuracy import PEERS
from harness import TASKS

LABELS = {
    "fastai": "fastai defaults\nResNet-18",
    "tuned": "tuned timm script\nResNet-18",
    "frozen": "frozen\nResNet-18",
    "default": "frozen (the default)\nDINOv2-small",
    "finetune": "finetune.yaml\nResNet-18",
    "best": "best.yaml\nDINOv2-small",
}


def main() -> None:
    results = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
    figure, axes = plt.subplots(figsize=(7.5, 4.4), layout="constrained")
    for tool, label in LABELS.items():
        tasks = {each["task"]: each for each in results if each["tool"] == tool and each["seed"] == 0}
        if len(tasks) == len(TASKS):
            point = mean(each["fit_s"] for each in tasks.values()), 100 * mean(each["acc"] for each in tasks.values())
            colour = "dimgrey" if tool in PEERS else "tab:blue"
            axes.scatter(*point, color=colour, marker="s" if tool in PEERS else "o", zorder=2)
            axes.annotate(
                label, point, (0, -8), textcoords="offset points", ha="center", va="top", color=colour, size=9
            )
    axes.set(xscale="log", xlabel="seconds to fit", ylabel="mean test accuracy over three tasks, %")
    axes.set_xticks([30, 60, 120, 300, 600], labels=["30", "60", "120", "300", "600"])
    axes.margins(x=0.15, y=0.15)
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(sys.argv[2], dpi=110)


if __name__ == "__main__":
    main()
