"""The default fit's speed and accuracy, against those of another checkout. The two fits run in turns.

git worktree add ../earlier COMMIT
python benchmarks/against.py ../shared ../earlier
"""

import json
from pathlib import Path

from harness import FINETUNE, TASKS, accuracy, cold_cache, parser, timed_in_turns


def main() -> None:
    options = parser(__doc__)
    options.add_argument("checkout", type=Path)
    options.add_argument("--tasks", nargs="+", default=TASKS)
    args = options.parse_args()
    for name in args.tasks:
        task = args.yardstick / "tasks" / name
        with cold_cache() as scratch:
            theirs = ["env", f"PYTHONPATH={args.checkout.absolute()}", f"FINETUNE_CACHE={scratch}/their-cache"]
            fit = [FINETUNE, "fit", f"--data.train={task}/train"]
            their_seconds, seconds = timed_in_turns(
                [*theirs, *fit, f"--out={scratch}/theirs"], [*fit, f"--out={scratch}/ours"]
            )
            engine = json.loads((scratch / "ours/summary.json").read_text())["engine"]
            score, their_score = (accuracy(scratch / run, task / "test") for run in ("ours", "theirs"))
        print(
            f"{name}: {seconds:.1f} s against {their_seconds:.1f} s, {their_seconds / seconds:.2f}x as fast ({engine})"
        )
        print(f"{name}: accuracy {score:.1%} against {their_score:.1%}", flush=True)


if __name__ == "__main__":
    main()
