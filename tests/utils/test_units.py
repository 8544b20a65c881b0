"""Parsing and formatting durations and sizes."""

import pytest

from finetune.errors import InputError
from finetune.utils.units import format_bytes, format_seconds, parse_bytes, parse_seconds


@pytest.mark.parametrize(("text", "seconds"), [(90, 90), ("90s", 90), ("1.5 min", 90), ("1H30m", 5400)])
def test_a_duration_is_parsed(text, seconds):
    assert parse_seconds(text, "key") == seconds


@pytest.mark.parametrize(("text", "count"), [(12, 12), ("12B", 12), ("1.5 kb", 1500), ("20GB", 20 * 10**9)])
def test_a_size_is_parsed(text, count):
    assert parse_bytes(text, "key") == count


@pytest.mark.parametrize(("parse", "text"), [(parse_seconds, "0s"), (parse_seconds, "1h30"), (parse_bytes, "1GiB")])
def test_bad_text_is_an_error_that_names_the_setting(parse, text):
    with pytest.raises(InputError, match=f"key: '{text}' is not a"):
        parse(text, "key")


@pytest.mark.parametrize(("count", "text"), [(0, "0 B"), (1234, "1.23 KB"), (999_999, "1 MB"), (2e15, "2,000 TB")])
def test_a_size_is_formatted_to_three_digits(count, text):
    assert format_bytes(count) == text


@pytest.mark.parametrize(("seconds", "text"), [(4.4, "4 s"), (59.6, "1 min 0 s"), (3725, "1 h 2 min")])
def test_a_duration_is_formatted_in_two_units(seconds, text):
    assert format_seconds(seconds) == text
