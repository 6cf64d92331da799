import numpy as np
import pandas as pd
import pytest

from ketlearn.studies.reproductions.generative_optimization import make_factor_market


@pytest.fixture
def prices(rng):
    market = make_factor_market(7, 0)
    changes = rng.multivariate_normal(market.returns, market.covariance, 40)
    table = pd.DataFrame(100 * np.cumprod(1 + changes, axis=0), columns=["=A1", *"BCDEFG"]).round(2)
    return table.set_index(pd.date_range("2024-01-01", periods=40, name="Date"))
