"""How often a default fit's labels are the same with this CPU's fast engine as in fp32.

python benchmarks/agreement.py ../shared
"""

import json

from harness import TASKS, cold_cache, fit, parser, predict_labels, score_labels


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
            fast = predict_labels(run, task / "test")
            exact = predict_labels(run, task / "test", "--engine=fp32")
        same_count = sum(fast[path] == exact[path] for path in exact)
        print(f"{name}: fitted with the engine {engine}")
        print(f"{name}: {same_count} of {len(exact)} labels are the same")
        print(f"{name}: accuracy {score_labels(fast):.1%}, and {score_labels(exact):.1%} in fp32", flush=True)


if __name__ == "__main__":
    main()
