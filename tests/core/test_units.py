import pytest

from planner import InputError
from planner.core.budget import Budget
from planner.core.units import format_bytes, parse_bytes


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (4096, 4096),
        ("4096.0", 4096),
        (4096.9, 4096),
        ("6GiB", 6 * 2**30),
        (" 1.5 gib ", 3 * 2**29),
        ("24G", 24 * 2**30),
        ("2GB", 2 * 10**9),
        ("1e9", 10**9),
        ("12.5%", 125),
        ("9007199254740993", 2**53 + 1),
    ],
)
def test_sizes_as_people_type_them(text, count):
    assert Budget.parse(text).bytes_of(1000) == count


@pytest.mark.parametrize("text", ["", "-1", "0.5", 0.5, "4,096", "6GIGS", "nan", "9999PiB", "50%"])
def test_what_is_not_a_size(text):
    with pytest.raises(InputError):
        parse_bytes(text)


def test_units_are_binary():
    assert list(map(format_bytes, [0, 1023, 1536, 40 * 2**30])) == [
        "0 B",
        "1023 B",
        "1.50 KiB",
        "40.00 GiB",
    ]
