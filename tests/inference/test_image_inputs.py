"""Listing the images at the paths that a user gives."""

import sys
from pathlib import Path

import pytest

from finetune.inference.image_inputs import list_unlabelled


def test_an_image_is_listed_once_however_its_path_is_spelled(photos):
    listed = list_unlabelled([str(photos / "red"), str(photos / "blue/../red")])
    assert sorted(listed) == sorted(map(str, (photos / "red").iterdir()))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows drops .. before it follows a link")
def test_a_parent_after_a_link_is_that_of_the_links_target(photos):
    Path("link").symlink_to(photos / "red")
    listed = list_unlabelled(["link/../blue"], limit=1)
    assert Path(listed[0]).parent.samefile(photos / "blue")
