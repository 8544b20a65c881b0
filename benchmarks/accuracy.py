"""Test accuracy and time to fit, for our recipes and the peers.

Each measurement is added to --results as a JSON line, and the table of that whole file is printed, with the seeds
averaged. Keep one file for one machine and one sitting, as times from elsewhere do not compare.

    python benchmarks/accuracy.py ../shared --results results.jsonl --run tuned frozen finetune best
"""

import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any

from harness import PEERS_SCRIPT, RESNET, TASKS, accuracy, cold_cache, fit, parser, timed

PEERS = ("fastai", "tuned", "probe", "tuned-dinov2")
OURS = {
    "frozen": [RESNET],
    "default": [],
    "auto": ["--model.backbone=auto"],
    "finetune": ["--config=finetune", RESNET],
    "best": ["--config=best"],
    "stages": ["--config=stages"],
    "lora": ["--config=lora"],
    "distill": ["--config=distill"],
    "classic": ["--config=classic"],
}


def measure_ours(tool: str, task: Path, seed: int, runs: Path) -> dict[str, Any]:
    flags = [*OURS[tool], f"--seed_everything={seed}"]
    if tool == "distill":  # its teacher is the default run, whose time is not counted
        teacher = runs / f"default-{task.name}-{seed}"
        if not teacher.exists():
            measure_ours("default", task, seed, runs)
        flags.append(f"--model.distill.teacher={teacher}")
    run = runs / f"{tool}-{task.name}-{seed}"
    with cold_cache():
        seconds = fit(task / "train", run, *flags).seconds
    return {
        "tool": tool,
        "task": task.name,
        "seed": seed,
        "acc": accuracy(run, task / "test"),
        "fit_s": round(seconds, 1),
    }


def average_seeds(results_file: Path, field: str) -> dict[str, dict[str, float]]:
    """Return the mean of one field of the results over the seeds, by tool and task."""
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for result in map(json.loads, results_file.read_text().splitlines()):
        values[result["tool"]][result["task"]].append(result[field])
    return {tool: {task: mean(each) for task, each in tasks.items()} for tool, tasks in values.items()}


def table(results_file: Path, names: Sequence[str]) -> str:
    accuracies, times = average_seeds(results_file, "acc"), average_seeds(results_file, "fit_s")
    peers = [peer for peer in PEERS if peer in times]
    rows = [["recipe", *names, "mean", "seconds", *(f"time against {peer}" for peer in peers)]]
    rows.append(["---"] * len(rows[0]))
    for tool, scores in accuracies.items():
        tasks = [task for task in names if task in scores]
        if not tasks:
            continue
        row = [tool, *(f"{100 * scores[task]:.1f}" if task in scores else "" for task in names)]
        row.append(f"{100 * mean(scores[task] for task in tasks):.1f}" if len(tasks) == len(names) else "")
        row.append(f"{mean(times[tool][task] for task in tasks):.0f}")
        for peer in peers:
            shared = [task for task in tasks if task in times[peer]]
            seconds, peer_seconds = (sum(times[each][task] for task in shared) for each in (tool, peer))
            row.append(f"{seconds / peer_seconds:.2f}" if shared else "")
        rows.append(row)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--results", type=Path, required=True)
    options.add_argument("--run", nargs="*", choices=[*PEERS, *OURS], default=[])
    options.add_argument("--tasks", nargs="+", default=TASKS)
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--fastai-python", default=sys.executable, help="the Python of an environment with fastai")
    options.add_argument("--keep", type=Path, help="keep the run folders here")
    options.add_argument("--bf16", action="store_true", help="give the peers bf16, as we take on a CPU that has it")
    args = options.parse_args()
    peer_flags = ["--bf16"] if args.bf16 else []
    with tempfile.TemporaryDirectory() as scratch:
        for task in (args.yardstick / "tasks" / name for name in args.tasks):
            for tool in args.run:
                if tool in PEERS:
                    python = args.fastai_python if tool == "fastai" else sys.executable
                    printed = timed(python, PEERS_SCRIPT, tool, task, f"--seed={args.seed}", *peer_flags).output
                    result = json.loads(printed.splitlines()[-1])
                else:
                    result = measure_ours(tool, task, args.seed, args.keep or Path(scratch))
                with args.results.open("a") as file:
                    print(json.dumps(result), file=file)
    print(table(args.results, args.tasks))


if __name__ == "__main__":
    main()
