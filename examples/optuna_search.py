"""Searching over `finetune.fit` with Optuna (`pip install optuna`), scored by cross-validation.

Run it from the repository's root:

    python examples/optuna_search.py data/train --trials 4 --out runs/search
    finetune predict runs/search/best data/test

The trials share the feature cache, so the backbone runs once for each image size and pooling, however many there are.
They also share the seed, and so get the same folds.

The search chooses on the same images that it scores, which flatters the best trial's score. Judge the winner on test
images, with `finetune test`.
"""

import argparse
import shutil
from pathlib import Path

import optuna

import finetune


def suggest_settings(trial: optuna.Trial) -> dict[str, dict]:
    """Choose among settings that change a linear probe. A learning rate would not, as the probe has a closed form."""
    return {
        "data": {"image_scale": trial.suggest_categorical("image_scale", [0.5, 1.0])},
        "model": {
            "head": {
                "features": trial.suggest_categorical("features", ["all", "last"]),
                "pooling": trial.suggest_categorical("pooling", ["auto", "avgmax"]),
            }
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Search for the settings with the best cross-validated metric.")
    parser.add_argument("data", help="The training images.")
    parser.add_argument("--trials", type=int, default=6)
    parser.add_argument("--out", type=Path, required=True, help="A new folder, for the best run.")
    args = parser.parse_args()

    def objective(trial: optuna.Trial) -> float:
        out = args.out / f"trial-{trial.number}"
        run = finetune.fit(args.data, out=out, report=False, trainer={"max_epochs": 0}, **suggest_settings(trial))
        shutil.rmtree(run.path)  # each holds a copy of the backbone
        return run.summary["cv"][run.summary["metric"]]

    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, n_trials=args.trials)

    best_settings = suggest_settings(optuna.trial.FixedTrial(study.best_params))
    best = finetune.fit(args.data, out=args.out / "best", trainer={"max_epochs": 0}, **best_settings)
    print(f"{study.best_params} scores {study.best_value:.3f}, and is saved in {best.path}")


if __name__ == "__main__":
    main()
