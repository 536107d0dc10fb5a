"""The distribution of one measurement over the reports that match a search."""

import math
from collections import Counter
from collections.abc import Mapping
from itertools import count
from typing import Any

import numpy as np
from pydantic import BaseModel, Field
from sqlalchemy import and_, func, select
from sqlalchemy.orm import Session

from kneemetry.db.study_tables import Job
from kneemetry.db.value_tables import ReportValue
from kneemetry.measurements import DEFINITIONS, QUANTITIES, Quantity
from kneemetry.measurements.definition import Classification
from kneemetry.repositories import job_search
from kneemetry.repositories.job_search import JobFilter, ValueFilter

_MAX_BIN_COUNT = 30


class HistogramBin(BaseModel):
    """The number of values from `low` up to, but not including, `high`."""

    low: float
    high: float
    count: int


class Summary(BaseModel):
    minimum: float
    lower_quartile: float
    median: float
    upper_quartile: float
    maximum: float
    mean: float
    sd: float | None = Field(description="The sample standard deviation. Null for a single value.")


class Cohort(BaseModel):
    """The values of one measurement in the current reports that match a search. Each report is one knee or leg."""

    measurement: str
    unit: str | None = Field(description="Null for a type.")
    count: int = Field(description="The number of matching reports.")
    withheld_count: int = Field(
        description="The number of reports that withhold the measurement and match the filters that need no value."
    )
    summary: Summary | None = Field(None, description="Null for a type, and without values.")
    bins: list[HistogramBin] = Field([], description="Empty for a type.")
    types: dict[str, int] = Field({}, description="For a type, the number of reports with each value.")


def describe_cohort(session: Session, key: str, job_filter: JobFilter) -> Cohort:
    """Return the distribution of the measurement `key`, which is that of `job_filter`, in the matching reports."""
    definition, quantity = DEFINITIONS[key], QUANTITIES.get(key)
    counts = _count_values(session, job_filter)
    withheld_count = counts.pop(None, 0)
    cohort = Cohort(
        measurement=key,
        unit=quantity.unit if quantity else None,
        count=sum(counts.values()),
        withheld_count=withheld_count,
    )
    if isinstance(definition, Classification):
        cohort.types = dict.fromkeys(definition.types, 0) | counts
    if quantity and counts:
        cohort.summary, cohort.bins = _summarize_values(counts), _build_bins(quantity, counts)
    return cohort


def _count_values(session: Session, job_filter: JobFilter) -> dict[Any, int]:
    """Return the number of matching reports for each value or type, and under None the number that withhold it."""
    is_match = and_(*job_search.build_value_conditions(job_filter))
    is_withheld = ReportValue.value.is_(None) & ReportValue.type_name.is_(None)
    statement = (
        select(ReportValue.value, ReportValue.type_name, func.count())
        .where(*job_search.build_report_conditions(job_filter), is_match | is_withheld)
        .group_by(ReportValue.value, ReportValue.type_name)
    )
    other_criteria = job_filter.model_dump(include=JobFilter.model_fields.keys() - ValueFilter.model_fields.keys())
    if any(other_criteria.values()):
        job_ids = job_search.select_jobs(JobFilter(**other_criteria)).with_only_columns(Job.id)
        statement = statement.where(ReportValue.job_id.in_(job_ids))
    return {type_name or value: row_count for value, type_name, row_count in session.execute(statement)}


def round_up_step(min_step: float) -> float:
    """Return the smallest of 1, 2 and 5 times a power of ten that is at least `min_step`, which must be positive."""
    steps = (factor * 10.0**exponent for exponent in count(math.floor(math.log10(min_step))) for factor in (1, 2, 5))
    return next(step for step in steps if step >= min_step)


def _summarize_values(frequencies: Mapping[float, int]) -> Summary:
    values = np.repeat(list(frequencies), list(frequencies.values()))
    minimum, lower, median, upper, maximum = np.quantile(values, np.linspace(0, 1, 5)).round(4).tolist()
    return Summary(
        minimum=minimum,
        lower_quartile=lower,
        median=median,
        upper_quartile=upper,
        maximum=maximum,
        mean=round(float(values.mean()), 4),
        sd=round(float(values.std(ddof=1)), 4) if len(values) > 1 else None,
    )


def _build_bins(quantity: Quantity, frequencies: Mapping[float, int]) -> list[HistogramBin]:
    """Return adjacent bins of equal width. Values are scaled to integers, so that the edges are exact."""
    scale = 10**quantity.decimals
    width = round(round_up_step(max(scale * (max(frequencies) - min(frequencies)) / (_MAX_BIN_COUNT - 1), 1)))
    counts = Counter[int]()
    for value, value_count in frequencies.items():
        counts[round(value * scale) // width] += value_count
    return [
        HistogramBin(low=index * width / scale, high=(index + 1) * width / scale, count=counts[index])
        for index in range(min(counts), max(counts) + 1)
    ]
