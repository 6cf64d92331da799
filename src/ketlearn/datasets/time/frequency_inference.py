"""Inference of the regular time grid that a column of times follows."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ketlearn.arrays import Floats, Integers, Mask

_DAY, _MONTH = np.timedelta64(86_400, "s"), np.timedelta64(1, "M")
# A time within this fraction of a step from a grid point counts as on the grid.
_STEP_TOLERANCE = 0.25
_UNITS: tuple[tuple[str, Any], ...] = (("day", "D"), ("hour", "h"), ("minute", "m"), ("second", "s"))
_YEAR_DAYS = 365.2425
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
# Holidays move some dates off a rule such as "the last working day".
_MIN_FRACTION_ON_RULE = 0.8
# One zone for each daylight saving rule. Other zones with the same rule give the same local times.
_ZONES = (
    "Europe/Berlin",
    "Europe/London",
    "Europe/Athens",
    "America/New_York",
    "Australia/Sydney",
    "Pacific/Auckland",
    "America/Santiago",
    "Asia/Jerusalem",
)


class TimeGrid(NamedTuple):
    """A regular grid of times, and the position on it of each input time."""

    steps: Floats
    """The position of each input time, in steps from the earliest. It is fractional for a time off the grid."""
    get_times: Callable[[Integers], Any]
    """Maps any integer step indices to their times."""
    spacing: str
    season: int | None
    """The calendar's shortest cycle, in steps."""
    cycles: tuple[float, ...] = ()
    """The longer calendar cycles, in steps: the week and the year."""
    note: str = ""
    """A note for the user on how the times were interpreted."""

    @property
    def step_indices(self) -> Integers:
        """The index of the grid step nearest to each input time, counted from the earliest."""
        return np.rint(self.steps).astype(np.int64)

    @property
    def off_grid_mask(self) -> Mask:
        """A mask of the input times that lie more than `_STEP_TOLERANCE` steps from the nearest grid point."""
        return np.abs(self.steps - self.step_indices) > _STEP_TOLERANCE

    @property
    def fill_fraction(self) -> float:
        """The fraction of the grid points that have an input time."""
        return len(_sort_unique(self.step_indices[~self.off_grid_mask])) / (round(self.steps.max()) + 1)

    def find_step_index(self, time: str) -> int:
        """Return the index of the first step at or after `time`, given as text. It may lie outside the input times."""
        sample = pd.Index(self.get_times(np.zeros(1, np.int64)))
        target_time: Any = pd.Timestamp(time) if isinstance(sample, pd.DatetimeIndex) else float(time)
        if isinstance(target_time, pd.Timestamp) and (target_time.tz is None) != (sample[0].tz is None):
            target_time = target_time.tz_localize(sample[0].tz)

        def get_time(step: int) -> Any:
            return self.get_times(np.array([step]))[0]

        search_radius = 1
        while not get_time(-search_radius) <= target_time <= get_time(search_radius):
            search_radius *= 2
        return bisect_left(range(-search_radius, search_radius + 1), target_time, key=get_time) - search_radius


def _sort_unique(values: NDArray[Any]) -> NDArray[Any]:
    """Return the sorted distinct `values`. np.unique hashes first, and is far slower on sorted times."""
    ordered = values.view(np.int64) if values.dtype.kind in "mM" else values
    if (ordered[1:] > ordered[:-1]).all():
        return values
    ordered = np.sort(ordered)
    return np.append(ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]).view(values.dtype)


def _compute_median_gap(values: NDArray[Any]) -> Any:
    """Return the lower median of the gaps between consecutive distinct `values`."""
    gaps = np.diff(_sort_unique(values))
    return gaps[0] if (gaps == gaps[0]).all() else np.sort(gaps)[(len(gaps) - 1) // 2]


def _build_numeric_grid(values: Floats) -> TimeGrid:
    """Return the evenly spaced grid of the numeric times `values`, such as years or step counts."""
    first, gap = values.min(), _compute_median_gap(values)
    if not (values % 1).any():
        return TimeGrid((values - first) / gap, lambda k: (first + gap * k).astype(np.int64), f"{gap:g}", None)
    gap = np.ptp(values) / np.rint(np.diff(_sort_unique(values)) / gap).sum()  # Rounded decimals make each gap inexact.
    return TimeGrid((values - first) / gap, lambda k: (first + gap * k).round(9), f"{gap:.4g}", None)


def _is_month_end(dates: pd.DatetimeIndex) -> Any:
    """Return a mask of the `dates` that are the last calendar day of their month.

    pandas's `is_month_end` means the last business day if it has inferred a business frequency.
    """
    return dates.day == dates.days_in_month


def _infer_month_rule(dates: pd.DatetimeIndex) -> pd.offsets.BaseOffset | None:
    """Return the monthly rule that `dates` follow, such as the last business day or the second Tuesday.

    Return None if they fall on a fixed day of the month, or follow no rule.
    """
    days = dates.normalize().unique()
    if days.day.nunique() == 1 or _is_month_end(days).all():
        return None
    weekday, week = int(np.median(days.day_of_week)), min(int(np.median(days.day - 1)) // 7, 3)
    rules = [
        pd.offsets.BMonthEnd(),
        pd.offsets.BMonthBegin(),
        pd.offsets.LastWeekOfMonth(weekday=weekday),
        pd.offsets.WeekOfMonth(week=week, weekday=weekday),
    ]
    on_rule_fractions = [np.mean([rule.is_on_offset(day) for day in days]) for rule in rules]
    same_day = max(_is_month_end(days).mean(), np.bincount(days.day).max() / len(days))
    return (
        rules[np.argmax(on_rule_fractions)]
        if max(on_rule_fractions) >= _MIN_FRACTION_ON_RULE and max(on_rule_fractions) > same_day
        else None
    )


def _build_monthly_grid(dates: pd.DatetimeIndex) -> TimeGrid:
    """Return the grid of `dates` that are a whole number of months apart."""
    months = dates.to_numpy().astype("datetime64[M]")
    first, gap = months.min(), _compute_median_gap(months)
    rule = _infer_month_rule(dates)
    day = 31 if _is_month_end(dates).all() else int(np.median(dates.day))

    def get_times(steps: Integers) -> Any:
        starts, next_starts = ((first + gap * steps + k * _MONTH).astype("datetime64[D]") for k in (0, 1))
        if rule is not None:
            return pd.DatetimeIndex(starts).map(rule.rollforward)
        return pd.DatetimeIndex(np.minimum(starts + (day - 1) * _DAY, next_starts - _DAY))

    size = int(gap.astype(int))
    spacing = f"{size} months" if size > 1 else f"{size} month"
    return TimeGrid((months - first) / gap, get_times, spacing, {1: 12, 2: 6, 3: 4, 6: 2}.get(size))


def _iter_half_month_grids(dates: pd.DatetimeIndex) -> Iterator[TimeGrid]:
    """Yield each semi-monthly grid that contains all of `dates`."""
    for rule in (pd.offsets.SemiMonthBegin, pd.offsets.SemiMonthEnd):
        for day in (15, 16):
            if all(map(rule(day_of_month=day).is_on_offset, dates)):
                yield _build_offset_grid(dates, rule(day_of_month=day), "half a month", 24)


def _build_offset_grid(dates: pd.DatetimeIndex, rule: pd.offsets.BaseOffset, spacing: str, season: int) -> TimeGrid:
    """Return the time grid that starts at the earliest of `dates` and advances by the pandas offset `rule`.

    `spacing` is the step's description for reports, and `season` is the seasonal period in steps.
    """
    first = dates.min()
    steps = pd.date_range(first, dates.max(), freq=rule).searchsorted(dates)
    return TimeGrid(
        np.asarray(steps, float), lambda k: pd.DatetimeIndex([first + int(n) * rule for n in k]), spacing, season
    )


def _infer_step_size(values: NDArray[Any]) -> tuple[Any, str]:
    """Return the median gap between the datetimes `values`, rounded if they jitter, and its text, such as "2 hours"."""
    gap = _compute_median_gap(values)
    name, unit = next((pair for pair in _UNITS if gap / np.timedelta64(1, pair[1]) > 0.95), _UNITS[-1])
    size = gap / np.timedelta64(1, unit)
    is_near = size > 0.95 and size != round(size) and abs(size / round(size) - 1) < 0.05
    if is_near and np.ptp(((values - values.min()) / gap + 0.5) % 1) > 0.1:
        size = round(size)  # Readings that come a little early or late still follow a round step.
        gap = np.timedelta64(size, unit)
    return gap, f"{size:g} {name}" if size == 1 else f"{size:g} {name}s"


def _list_longer_periods(steps_per_day: float, days_per_week: int) -> tuple[float, ...]:
    """Return the seasonal periods, in time steps, of the week (only if `steps_per_day` > 1) and of the year."""
    steps_per_week = steps_per_day * days_per_week
    steps_per_year = steps_per_week * _YEAR_DAYS / 7
    return (steps_per_week, steps_per_year) if steps_per_day > 1 else (steps_per_year,)


def _build_uniform_grid(values: NDArray[Any]) -> TimeGrid:
    """Return the grid with a constant step that fits the datetimes `values`."""
    first = values.min()
    gap, spacing = _infer_step_size(values)
    season = {1.0: 7, 7.0: 52}.get(gap / _DAY, int(_DAY / gap) if gap < _DAY and not _DAY % gap else None)
    cycles = () if season == 52 or gap > 31 * _DAY else _list_longer_periods(float(_DAY / gap), 7)
    return TimeGrid((values - first) / gap, lambda k: pd.DatetimeIndex(first + gap * k), spacing, season, cycles)


def _build_business_grid(values: NDArray[Any], is_open: Mask, slots: NDArray[Any]) -> TimeGrid:
    """Return the grid of `values` whose steps are the times of day `slots` on the weekdays marked in `is_open`.

    Holidays count as missing values.
    """
    calendar = pd.offsets.CustomBusinessDay(weekmask=" ".join(np.compress(is_open, _WEEKDAYS))).calendar
    gap, spacing = _infer_step_size(values)
    days = values.astype("datetime64[D]")
    days_per_week = int(is_open.sum())
    slot_indices = np.searchsorted(slots[:-1] + np.diff(slots) / 2, values - days)
    steps = np.busday_count(days.min(), days, busdaycal=calendar) * len(slots) + slot_indices
    first = steps.min()
    jitter = ((values - days - slots[slot_indices]) / gap).clip(-0.49, 0.49) if len(slots) > 1 else 0.0

    def get_times(step_indices: Integers) -> Any:
        day, slot_index = np.divmod(first + step_indices, len(slots))
        return pd.DatetimeIndex(np.busday_offset(days.min(), day, busdaycal=calendar) + slots[slot_index])

    if len(slots) > 1:
        spacing += f" ({len(slots)} a day, {days_per_week} days a week)"
    else:
        spacing = "1 working day" if days_per_week == 5 else f"1 working day ({days_per_week} a week)"
    season = len(slots) if len(slots) > 1 else days_per_week
    return TimeGrid(steps - first + jitter, get_times, spacing, season, _list_longer_periods(len(slots), days_per_week))


def _iter_business_grids(dates: pd.DatetimeIndex) -> Iterator[tuple[TimeGrid, bool]]:
    """Yield (time grid, has evidence) for each business-day or business-hour schedule that fits `dates`.

    The flag is true if `dates` really skip weekdays or nights, and false if the schedule is only assumed.
    """
    values = dates.to_numpy()
    gap, days = _infer_step_size(values)[0], values.astype("datetime64[D]")
    is_seen = np.bincount(dates.day_of_week, minlength=7) > 0
    span, n_days = np.ptp(values), len(_sort_unique(days))
    slots, counts = np.unique(_sort_unique(values) - _sort_unique(values).astype("datetime64[D]"), return_counts=True)
    if gap >= _DAY:
        slots = slots[[counts.argmax()]]
    elif (slots := slots[counts > n_days / 4]).size < 2 or n_days < 2:
        return
    has_nights = gap < _DAY and len(slots) < _DAY / gap
    has_closed_weekdays = not is_seen.all() and span > 14 * _DAY
    if has_closed_weekdays and len(slots) * is_seen.sum() > 1:
        yield _build_business_grid(values, is_seen, slots), True
    # A short file may not reveal its working week. If it skips or never reaches a weekend, assume that it is closed
    # then.
    for n_open in (7, 5, 6) if span > 14 * _DAY or is_seen[5:].any() else (5, 7, 6):
        if not is_seen[n_open:].any() and (has_nights or n_open < 7):
            yield _build_business_grid(values, np.arange(7) < n_open, slots), has_nights and n_days > 2


def _build_time_zone_grid(dates: pd.DatetimeIndex, zone: Any) -> TimeGrid | None:
    """Return the grid of `dates` as local times in `zone`, or None if one of them does not exist there.

    With daylight saving, one hour occurs twice in autumn and one is skipped in spring.
    """
    backwards = dates[0] > dates[-1]
    is_summer = ~dates.duplicated(keep="last" if backwards else "first")
    zoned = dates.tz_convert(zone) if dates.tz else dates.tz_localize(zone, ambiguous=is_summer, nonexistent="NaT")
    if zoned.hasnans:
        return None
    utc_grid = _build_uniform_grid(zoned.tz_convert(None).to_numpy())

    def get_times(steps: Integers) -> Any:
        local = utc_grid.get_times(steps).tz_localize("UTC").tz_convert(zone)
        return local if dates.tz else local.tz_localize(None)

    return utc_grid._replace(
        get_times=get_times, note="" if dates.tz else f"The times follow the clock changes of {zone}."
    )


def _count_irregular_steps(grid: TimeGrid) -> int:
    """Return the number of gaps between consecutive input times of `grid` that are not one step long."""
    return int((np.abs(np.diff(np.sort(grid.steps)) - 1) > _STEP_TOLERANCE).sum())


def _iter_candidate_grids(dates: pd.DatetimeIndex) -> Iterator[tuple[TimeGrid, bool]]:
    """Yield each grid that `dates` could follow, most specific first, and whether the dates give evidence for it."""
    local = dates.tz_localize(None)
    values = local.to_numpy()
    gap, gaps = _compute_median_gap(values), np.diff(_sort_unique(values))
    is_unbroken = (gaps == gap).all()
    is_even = is_unbroken or not (gaps % gap).any()
    if gap >= 28 * _DAY and np.ptp(values.astype("datetime64[M]")):
        yield _build_monthly_grid(local), local.day.nunique() == 1 or _is_month_end(local).all() or not is_even
    elif 13 * _DAY <= gap <= 17 * _DAY:
        yield from ((grid, not is_even) for grid in _iter_half_month_grids(local))
    elif gap < 1.05 * _DAY and not (is_unbroken and gap <= _DAY and len(gaps) * gap > 14 * _DAY):
        yield from _iter_business_grids(local)
    best = uniform_grid = _build_uniform_grid(values)
    if gap < _DAY / 2 and (dates.tz or _count_irregular_steps(uniform_grid)):
        zoned = filter(None, (_build_time_zone_grid(dates, zone) for zone in ([dates.tz] if dates.tz else _ZONES)))
        best = min([*zoned, uniform_grid] if dates.tz else [uniform_grid, *zoned], key=_count_irregular_steps)
    yield best, True


def infer_time_grid(times: pd.Series, spacing: str | None = None) -> TimeGrid:
    """Return the grid that best fits `times`: dates or numbers, of which at least two differ.

    A grid with the expected `spacing` is preferred.
    """
    if pd.api.types.is_numeric_dtype(times):
        return _build_numeric_grid(times.to_numpy(float))
    candidates = list(_iter_candidate_grids(pd.DatetimeIndex(times)))
    expected_grids = [grid for grid, _ in candidates if grid.spacing == spacing]
    supported_grids = [grid for grid, is_supported in candidates if is_supported]
    return next(
        (grid for grid in [*expected_grids, *supported_grids] if not grid.off_grid_mask.any()), supported_grids[0]
    )
