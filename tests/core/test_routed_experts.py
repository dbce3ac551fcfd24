"""Routed experts are refused where they would be replayed for the wrong token or layer."""

import pytest

from gym_core.capture.experts import RoutedExperts
from gym_core.errors import InputError


def test_numbers_that_end_within_a_token_are_refused():
    with pytest.raises(InputError, match="6 routed experts do not divide into tokens of 2 layers with 2 each"):
        RoutedExperts.from_bytes(bytes(6), 1, layers=2, per_token=2)


def test_bytes_that_end_within_a_number_are_refused():
    with pytest.raises(InputError, match="5 bytes are not a whole number"):
        RoutedExperts.from_bytes(bytes(5), 2, layers=1, per_token=2)


def test_only_pieces_of_one_shape_are_joined():
    first = RoutedExperts.of([[[1, 2]]])
    assert RoutedExperts.joined([first, RoutedExperts.of([[[3, 4]]])]).tolist() == [[[1, 2]], [[3, 4]]]
    with pytest.raises(InputError, match="differ in their layers"):
        RoutedExperts.joined([first, RoutedExperts.of([[[3], [4]]])])


@pytest.mark.parametrize("tokens", [0, slice(None, None, 2)])
def test_only_a_plain_slice_is_taken(tokens):
    with pytest.raises(TypeError, match="only a plain slice"):
        RoutedExperts.of([[[1]], [[2]], [[3]]])[tokens]
