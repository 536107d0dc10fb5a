"""Normalized search keys for patient names and dates. They are stored, so a change to them needs a migration."""

import re
from collections.abc import Callable

from sqlalchemy.engine.default import DefaultExecutionContext

from kneemetry.names import split_name


def build_name_key(name: str) -> str:
    """Return the normalized words of `name`, each preceded by a space so that prefixes can be matched."""
    return "".join(f" {word}" for word in split_name(name))


def build_date_key(date: str) -> str:
    """Return `date` as YYYYMMDD, or an empty string if it does not have eight digits."""
    digits = re.sub(r"[-./]", "", date)
    return digits if re.fullmatch(r"[0-9]{8}", digits) else ""


def create_derived_default(column: str, build_key: Callable[[str], str]) -> Callable[[DefaultExecutionContext], str]:
    """Return a column default that applies `build_key` to the value of `column` in the inserted row."""
    return lambda context: build_key(context.get_current_parameters()[column])  # type: ignore[no-untyped-call]
