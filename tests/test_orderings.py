import numpy as np
import pytest

from ardist import orderings


def test_reverse_and_random(key):
    assert orderings.reverse(3).tolist() == [2, 1, 0]
    order = orderings.random(key, 20).tolist()
    assert sorted(order) == list(range(20)) != order


def test_snake_always_steps_to_a_neighbour():
    assert orderings.snake((2, 3)).tolist() == [0, 1, 2, 5, 4, 3]
    cells = np.stack(np.unravel_index(orderings.snake((3, 3, 4)), (3, 3, 4)), 1)
    assert len(np.unique(cells, axis=0)) == 36
    assert (np.abs(np.diff(cells, axis=0)).sum(1) == 1).all()


def test_breadth_first_goes_level_by_level_and_reaches_every_component():
    adjacency = np.zeros((6, 6))
    adjacency[[0, 0, 3, 2], [3, 5, 1, 4]] = 1
    assert orderings.breadth_first(adjacency + adjacency.T).tolist() == [0, 3, 5, 1, 2, 4]
    with pytest.raises(ValueError, match=r"square.*\(2, 3\)"):
        orderings.breadth_first(np.ones((2, 3)))
