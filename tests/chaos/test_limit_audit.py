"""The audit of limits notices a breach, and only that."""

from .limits import beyond_concurrency, beyond_rate, out_of_order


def test_a_third_body_beside_two_is_found():
    assert beyond_concurrency([(1, 0, 5), (2, 1, 2), (3, 2.5, 4), (4, 3, 6)]) == [4]


def test_a_start_too_many_in_one_second_is_found_unless_it_may_have_been_admitted_later():
    assert beyond_rate([(1, 0, 0.1), (2, 0.4, 0.5), (3, 0.8, 0.9)], 2) == [1]
    assert beyond_rate([(1, 0, 0.1), (2, 0.4, 0.5), (3, 0.8, 1.1)], 2) == []


def test_a_start_before_the_success_of_the_one_ahead_in_its_line_is_found():
    assert out_of_order([(0, 1), (0, 4), (4, 3), (1, 0), (8, 9)], {0: 5, 4: 6, 1: 7}) == [4]
