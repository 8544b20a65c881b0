"""Progress lines, as a log file gets them."""

from types import SimpleNamespace

import pytest

from finetune.utils import console


@pytest.mark.parametrize(
    ("total", "expected"),
    [
        (50, ["Reading: 1 of 50", "Reading: 21 of 50, 29 s left"]),
        (None, ["Reading: 1", "Reading: 21"]),
    ],
)
def test_a_slow_start_does_not_count_towards_the_time_left(total, expected, monkeypatch, capsys):
    clock = iter([0, 60, 80])
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    with console.Progress("Reading", total) as progress:
        progress.advance()
        progress.advance(20)
    assert capsys.readouterr().err.splitlines() == expected
