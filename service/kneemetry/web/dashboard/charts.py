"""The layout of the histogram of a cohort and of the charts of a trend. Coordinates are SVG user units."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from statistics import fmean
from typing import ClassVar, NamedTuple, Self

from kneemetry.measurements import QUANTITIES, Quantity
from kneemetry.repositories.cohorts import Cohort, round_up_step
from kneemetry.repositories.trends import Trend, WeekStatistics

_LEFT, _TOP, _RIGHT, _BOTTOM = 56, 10, 460, 150
_MAX_Y_INTERVAL_COUNT, _MAX_X_INTERVAL_COUNT, _WEEK_TICK_COUNT = 4, 8, 3
_BAR_GAP = 2
_MIN_SHARE_AXIS_PERCENT = 10

type Ticks = list[tuple[float, str]]


class Bar(NamedTuple):
    """A bar from the x axis up to `y`, centred on `x`."""

    x: float
    y: float
    width: float
    title: str


class Point(NamedTuple):
    """A value at (`x`, `y`), with an error bar from `top` to `bottom`."""

    x: float
    y: float
    top: float
    bottom: float
    title: str


@dataclass(frozen=True)
class Chart:
    size: ClassVar = (480, 176)
    plot_box: ClassVar = (_LEFT, _TOP, _RIGHT, _BOTTOM)

    x_ticks: Ticks
    y_ticks: Ticks
    bars: list[Bar] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    reference_y: float | None = None


class ScannerCharts(NamedTuple):
    scanner: str
    report_count: int
    withheld_count: int
    mean_chart: Chart | None
    withheld_chart: Chart


@dataclass(frozen=True)
class _ValueAxis:
    """The y axis, from `first_index` to `last_index` times `step`."""

    step: float
    first_index: int
    last_index: int

    @classmethod
    def from_values(cls, values: Sequence[float], min_step: float) -> Self:
        step = round_up_step(max((max(values) - min(values)) / _MAX_Y_INTERVAL_COUNT, min_step))
        first_index = math.floor(min(values) / step)
        return cls(step, first_index, max(math.ceil(max(values) / step), first_index + 1))

    def get_y(self, value: float) -> float:
        fraction = (value / self.step - self.first_index) / (self.last_index - self.first_index)
        return round(_BOTTOM - fraction * (_BOTTOM - _TOP), 1)

    def list_ticks(self, suffix: str = "") -> Ticks:
        values = (index * self.step for index in range(self.first_index, self.last_index + 1))
        return [(self.get_y(value), f"{value:,g}{suffix}") for value in values]


class _SlotAxis(NamedTuple):
    """The x axis, divided into `slot_count` slots of equal width."""

    slot_count: int

    def get_x(self, index: float) -> float:
        """Return the centre of the slot `index`."""
        return round(_LEFT + (index + 0.5) * (_RIGHT - _LEFT) / self.slot_count, 1)

    def build_bar(self, index: int, y: float, title: str) -> Bar:
        return Bar(self.get_x(index), y, round((_RIGHT - _LEFT) / self.slot_count - _BAR_GAP, 2), title)


def build_histogram(cohort: Cohort) -> Chart:
    """Return the histogram of `cohort`, which must have values."""
    counts = cohort.types or {f"{item.low:g} to below {item.high:g}": item.count for item in cohort.bins}
    x_axis, y_axis = _SlotAxis(len(counts)), _ValueAxis.from_values([0, *counts.values()], 1)
    x_ticks = [(x_axis.get_x(index), name) for index, name in enumerate(cohort.types)]
    if cohort.bins:
        edges = [cohort.bins[0].low, *(item.high for item in cohort.bins)]
        width = round(edges[1] - edges[0], 9)
        step = round_up_step(width * max(len(counts) / _MAX_X_INTERVAL_COUNT, 1))
        tick_indexes = range(math.ceil(round(edges[0] / step, 9)), math.floor(round(edges[-1] / step, 9)) + 1)
        x_ticks = [
            (x_axis.get_x((index * step - edges[0]) / width - 0.5), f"{index * step:g}") for index in tick_indexes
        ]
    bars = [
        x_axis.build_bar(index, y_axis.get_y(count), f"{label}: {count:,}")
        for index, (label, count) in enumerate(counts.items())
    ]
    return Chart(x_ticks, y_axis.list_ticks(), bars)


def rank_scanners(trend: Trend) -> list[str]:
    """Return the scanners of `trend`, in descending order of their number of reports."""
    counts = Counter[str]()
    for week in trend.weeks:
        counts[week.scanner] += week.count + week.withheld_count
    return [scanner for scanner, _ in counts.most_common()]


def build_scanner_charts(trend: Trend, scanners: Sequence[str]) -> list[ScannerCharts]:
    """Return the charts of each of `scanners`. They share their axes, so that they can be compared."""
    weeks = [week for week in trend.weeks if week.scanner in scanners]
    if not weeks:
        return []
    layout, charts = _TrendLayout(weeks, QUANTITIES.get(trend.measurement)), []
    for scanner in scanners:
        own_weeks = [week for week in weeks if week.scanner == scanner]
        withheld_count = sum(week.withheld_count for week in own_weeks)
        report_count = withheld_count + sum(week.count for week in own_weeks)
        mean_chart, withheld_chart = layout.build_mean_chart(own_weeks), layout.build_withheld_chart(own_weeks)
        charts.append(ScannerCharts(scanner, report_count, withheld_count, mean_chart, withheld_chart))
    return charts


class _TrendLayout:
    """The axes that cover `weeks`, which are in chronological order."""

    def __init__(self, weeks: Sequence[WeekStatistics], quantity: Quantity | None) -> None:
        self._first_week, self._quantity = weeks[0].week, quantity
        last_index = self._get_index(weeks[-1].week)
        self._x_axis = _SlotAxis(last_index + 1)
        tick_indexes = {last_index * (2 * number + 1) // (2 * _WEEK_TICK_COUNT) for number in range(_WEEK_TICK_COUNT)}
        self._x_ticks = [
            (self._x_axis.get_x(index), str(self._first_week + timedelta(weeks=index)))
            for index in sorted(tick_indexes)
        ]
        shares = [100 * week.withheld_share for week in weeks]
        self._share_axis = _ValueAxis.from_values([0, _MIN_SHARE_AXIS_PERCENT, *shares], 1)
        self._means = [(week.mean, week.count) for week in weeks if week.mean is not None]
        self._interval_ends = [end for _, *ends in _list_intervals(weeks) for end in ends]

    def _get_index(self, week: date) -> int:
        return (week - self._first_week).days // 7

    def build_mean_chart(self, weeks: Iterable[WeekStatistics]) -> Chart | None:
        """Return the chart of the means of `weeks`, or None if they have no numeric value."""
        if not (self._quantity and (intervals := _list_intervals(weeks))):
            return None
        y_axis = _ValueAxis.from_values(self._interval_ends, 10**-self._quantity.decimals)
        points = [
            Point(
                self._x_axis.get_x(self._get_index(week.week)),
                y_axis.get_y(mean),
                y_axis.get_y(high),
                y_axis.get_y(low),
                f"Week of {week.week}: {self._quantity.format_value(mean)}, n = {week.count:,}",
            )
            for week, mean, low, high in intervals
        ]
        overall_mean = fmean([mean for mean, _ in self._means], [count for _, count in self._means])
        return Chart(self._x_ticks, y_axis.list_ticks(), points=points, reference_y=y_axis.get_y(overall_mean))

    def build_withheld_chart(self, weeks: Iterable[WeekStatistics]) -> Chart:
        points = []
        for week in weeks:
            x, y = self._x_axis.get_x(self._get_index(week.week)), self._share_axis.get_y(100 * week.withheld_share)
            title = f"Week of {week.week}: {week.withheld_count:,} of {week.count + week.withheld_count:,} withheld"
            points.append(Point(x, y, y, y, title))
        return Chart(self._x_ticks, self._share_axis.list_ticks("%"), points=points)


def _list_intervals(weeks: Iterable[WeekStatistics]) -> list[tuple[WeekStatistics, float, float, float]]:
    """Return each of `weeks` that has a mean, with that mean, and the mean minus and plus its standard error."""
    errors = [(week, week.mean, (week.sd or 0) / math.sqrt(week.count)) for week in weeks if week.mean is not None]
    return [(week, mean, mean - error, mean + error) for week, mean, error in errors]
