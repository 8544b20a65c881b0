"""Everything that differs between multi-class classification, multi-label classification and regression.

To add a task, subclass `Task` in a new file, create its one instance there, and list that in `TASKS`.
The instance's variable must be the task's `name` in upper case, since it is pickled by that name.
Code elsewhere never asks which task it has, but only for its attributes, such as `is_classification`. The readers know
three kinds of raw label: a name, a set of names and a row of numbers. Another kind needs a case in them too.
"""

from finetune.tasks.base import Task
from finetune.tasks.multiclass import MULTICLASS
from finetune.tasks.multilabel import MULTILABEL
from finetune.tasks.regression import REGRESSION

__all__ = ["MULTICLASS", "MULTILABEL", "REGRESSION", "TASKS", "Classes", "Task"]

TASKS: dict[str, Task] = {task.name: task for task in (MULTICLASS, MULTILABEL, REGRESSION)}


class Classes(list[str]):
    """A list of class names that knows its task, so that `classes=data.classes` tells a model all that it needs."""

    task = MULTICLASS.name
