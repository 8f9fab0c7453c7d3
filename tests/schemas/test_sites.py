from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from midstream.schemas import InputError
from midstream.schemas.sites import format_numbers, parse_numbers, stored_sites


def test_ranges_are_inclusive():
    assert parse_numbers("9, 0,8-12", "layers") == [0, 8, 9, 10, 11, 12]


@given(st.sets(st.integers(0, 40), min_size=1))
def test_formatted_ranges_read_back(numbers):
    assert parse_numbers(format_numbers(numbers), "layers") == sorted(numbers)


@settings(max_examples=300)
@given(st.text("0123456789,- ²٣x.") | st.text())
def test_any_text_gives_layers_or_a_clear_error(text):
    with suppress(InputError):
        layers = parse_numbers(text, "layers")
        assert layers and layers == sorted(set(layers)) and layers[0] >= 0


def test_keeping_a_layer_keeps_its_input():
    assert list(map(str, stored_sites([0, 5]))) == [
        *("resid_pre_0", "resid_mid_0", "resid_post_0"),
        *("resid_post_4", "resid_mid_5", "resid_post_5"),
    ]
