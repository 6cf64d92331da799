"""A forecaster for each series of a table in long format."""

from typing import Any, NamedTuple

from ketlearn.arrays import Floats


class Panel(NamedTuple):
    """The fitted forecasters that `ketlearn.forecast` returns when it is given an `id`.

    Attributes
    ----------
    ids : list of str
    forecasters : list of fitted forecasters
        One for each id.

    Examples
    --------
    >>> from ketlearn.reservoirs import ReservoirForecaster
    >>> Panel(["north"], [ReservoirForecaster().fit([3.0] * 40)]).predict(2)
    {'north': array([3., 3.])}
    """

    ids: list[str]
    forecasters: list[Any]

    @property
    def horizon_(self) -> int:
        """The number of steps ahead for which each forecaster has a prediction interval."""
        return int(self.forecasters[0].horizon_)

    def predict(self, steps: int) -> dict[str, Floats]:
        """Forecast each series from its end.

        Parameters
        ----------
        steps : int
            How many steps ahead.

        Returns
        -------
        dict of id to ndarray
            The forecast of each series.
        """
        return {name: model.predict(steps) for name, model in zip(self.ids, self.forecasters, strict=True)}
