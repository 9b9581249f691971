from numpy.testing import assert_array_equal
from pandas.testing import assert_series_equal
from statsmodels.datasets import co2, sunspots

import ardist


def test_sunspots_equal_statsmodels_copy():
    assert_array_equal(ardist.datasets.sunspots(), sunspots.load_pandas().data["SUNACTIVITY"])


def test_co2_is_the_monthly_mean_of_statsmodels_copy():
    expected = co2.load_pandas().data["co2"].resample("MS").mean()
    assert_series_equal(
        ardist.datasets.co2(),
        expected,
        check_names=False,
        check_index_type=False,
        atol=0.006,
        rtol=0,
    )
