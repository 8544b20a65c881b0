"""How often a saved model gives the same label with this CPU's fast engine as in fp32, which any other machine has.

The model is a default fit. `predict` chooses its own engine, so the images that it ran there are counted too.

    python benchmarks/agreement.py ../shared
"""

import json
import sys

from harness import TASKS, cold_cache, fit, parser, predict, score_predictions

_ROUNDING = 1e-4  # fp32 itself differs by less than this between batches


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--tasks", nargs="+", default=TASKS)
    args = options.parse_args()
    for name in args.tasks:
        task = args.yardstick / "tasks" / name
        with cold_cache() as scratch:
            run = scratch / "run"
            fit(task / "train", run)
            engine = json.loads((run / "summary.json").read_text())["engine"]
            fast = predict(run, task / "test")
            exact = predict(run, task / "test", "--engine=fp32")

        pairs = list(zip(fast, exact, strict=True))
        changed_count = sum(abs(row["confidence"] - other["confidence"]) > _ROUNDING for row, other in pairs)
        if not changed_count:
            sys.exit(f"{name}: predict used no fast engine, so there is nothing to compare.")
        same_count = sum(row["label"] == other["label"] for row, other in pairs)
        print(f"{name}: fitted with the engine {engine}")
        print(f"{name}: the engine changed {changed_count} of {len(pairs)} confidences, and {same_count} labels agree")
        print(f"{name}: accuracy {score_predictions(fast):.1%}, and {score_predictions(exact):.1%} in fp32", flush=True)


if __name__ == "__main__":
    main()
