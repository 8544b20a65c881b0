"""Test accuracy and time to fit, for our recipes and the peers.

Each measurement is added to --results as a JSON line, and the table of that whole file is printed. Keep one file for
one machine and one sitting, as times from elsewhere do not compare.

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


def table(results: list[dict[str, Any]], names: Sequence[str]) -> str:
    by_tool: dict[tuple[str, int], dict[str, dict[str, Any]]] = defaultdict(dict)
    for result in results:
        if result["task"] in names:
            by_tool[result["tool"], result["seed"]][result["task"]] = result
    lines = [
        f"| recipe | seed | {' | '.join(names)} | mean | seconds | of tuned's | of fastai's |",
        "|---" * (6 + len(names)) + "|",
    ]
    for (tool, seed), tasks in by_tool.items():
        cells = [f"{100 * tasks[task]['acc']:.1f}" if task in tasks else "" for task in names]
        cells.append(f"{100 * mean(each['acc'] for each in tasks.values()):.1f}" if len(tasks) == len(names) else "")
        seconds = mean(each["fit_s"] for each in tasks.values())
        cells.append(f"{seconds:.0f}")
        for peer in (by_tool.get(("tuned", 0), {}), by_tool.get(("fastai", 0), {})):
            cells.append(
                f"{seconds / mean(peer[task]['fit_s'] for task in tasks):.2f}" if tasks.keys() <= peer.keys() else ""
            )
        lines.append(f"| {tool} | {seed} | {' | '.join(cells)} |")
    return "\n".join(lines)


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
    print(table([json.loads(line) for line in args.results.read_text().splitlines()], args.tasks))


if __name__ == "__main__":
    main()
