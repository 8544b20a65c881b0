"""The labels of a torch Dataset."""

import pytest
import torch
from layouts import NAMES, png, read


class Pairs(torch.utils.data.Dataset):
    def __init__(self, labels, classes):
        self.labels = labels
        self.classes = classes

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return png(index), self.labels[index]


def test_class_numbers_are_the_names_if_classes_is_none():
    assert read(Pairs([0, 1, 0], classes=None)).listing("train").labels == ["0", "1", "0"]


@pytest.mark.parametrize("container", [list, tuple, set])
def test_class_numbers_may_be_a_collection_of_tensors(container):
    labels = [container(torch.tensor(numbers)) for numbers in ([0, 2], [1])]
    assert read(Pairs(labels, NAMES)).listing("train").labels == [("ant", "fly"), ("bee",)]
