"""What unlabelled images add to a ResNet-18 that has 200 labels. The target is 3 points, as a mean over the tasks.

The teacher is the default fit on those 200 labels. Each student is fitted on them twice, with the same settings: alone,
and with the task's other training images as `model.distill.unlabelled`. No run is given the labels of those others.

    frozen    a linear probe on the frozen ResNet-18
    student   configs/student.yaml, which has the teacher also when it is fitted on the 200 alone
"""

import tempfile
from pathlib import Path
from statistics import mean

from harness import FINETUNE, RESNET, TASKS, draw_subset, fit, parser, timed, write_table

from finetune.run_folder import read_summary

STUDENTS = ("frozen", "student")


def score(train: Path, test: Path, out: Path, *flags: object) -> float:
    """Fit a run unless it has finished already, and return its test accuracy in percent."""
    if not out.exists():
        fit(train, out, f"--data.test={test}", "--report=false", *flags)
    elif read_summary(out).get("status") != "finished":
        timed(FINETUNE, "fit", f"--resume={out}")
    return 100 * read_summary(out)["test"]["accuracy"]


def measure(task: Path, student: str, label_count: int, seed: int, folder: Path) -> tuple[float, float, float]:
    """Return the test accuracy of the teacher, of the student alone, and of the student with unlabelled images."""
    table = write_table(folder / "labels.csv", draw_subset(task / "train", label_count, seed))
    test = task / "test"
    seeded = f"--seed_everything={seed}"
    teacher_accuracy = score(table, test, folder / "teacher", seeded)

    teacher = f"--model.distill.teacher={folder / 'teacher'}"
    settings = [RESNET] if student == "frozen" else ["--config=student", teacher]
    alone = score(table, test, folder / f"{student}-alone", *settings, seeded)
    # The run itself leaves out the labelled images of this folder, and any duplicates of test images.
    unlabelled = f"--model.distill.unlabelled={task / 'train'}"
    taught = score(table, test, folder / f"{student}-unlabelled", *settings, seeded, teacher, unlabelled)
    return teacher_accuracy, alone, taught


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--students", nargs="+", choices=STUDENTS, default=STUDENTS)
    arguments.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    arguments.add_argument("--seeds", nargs="+", type=int, default=[0], help="each draws other labelled images")
    arguments.add_argument("--labels", type=int, default=200)
    arguments.add_argument("--keep", type=Path, help="a folder to keep the runs in, and to reuse them from")
    options = arguments.parse_args()

    print("| Student | Task | Teacher | Alone | With unlabelled images | Gain |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        runs = (options.keep or Path(scratch)).resolve()
        for student in options.students:
            by_task = []
            for name in options.tasks:
                task = options.yardstick.resolve() / "tasks" / name
                by_seed = [
                    measure(task, student, options.labels, seed, runs / f"{name}-{options.labels}-{seed}")
                    for seed in options.seeds
                ]
                by_task.append([mean(column) for column in zip(*by_seed, strict=True)])
                print_row(student, name, *by_task[-1])
            print_row(student, "mean", *(mean(column) for column in zip(*by_task, strict=True)))


def print_row(student: str, task: str, teacher: float, alone: float, taught: float) -> None:
    print(f"| {student} | {task} | {teacher:.1f} | {alone:.1f} | {taught:.1f} | {taught - alone:+.1f} |", flush=True)


if __name__ == "__main__":
    main()
