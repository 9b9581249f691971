from numpy.testing import assert_array_equal
from statsmodels.datasets import sunspots

import ardist


def test_sunspots_equal_statsmodels_copy():
    assert_array_equal(ardist.datasets.sunspots(), sunspots.load_pandas().data["SUNACTIVITY"])
