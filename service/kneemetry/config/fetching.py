"""The settings of retrieval, back-fills and the scheduled catch-up."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, StringConstraints

from kneemetry.measurements import MEASUREMENT_SETS

MODALITIES = tuple(sorted({name for entry in MEASUREMENT_SETS.values() for name in entry.modalities if name}))
# An analysis accepts these, but most such series are fluoroscopy, angiography, screenshots or scanned documents.
_NONSPECIFIC_MODALITIES = ("OT", "RF", "SC", "XA", "XC")
DEFAULT_MODALITIES = tuple(name for name in MODALITIES if name not in _NONSPECIFIC_MODALITIES)
MAX_CATCH_UP_DAYS = 30


def _normalize_modalities(names: tuple[str, ...]) -> tuple[str, ...]:
    normalized = {name.strip().upper() for name in names}
    if not normalized <= set(MODALITIES):
        raise ValueError(f"each modality must be one of {', '.join(MODALITIES)}")
    return tuple(sorted(normalized))


Modalities = Annotated[tuple[str, ...], Field(min_length=1), AfterValidator(_normalize_modalities)]
_Description = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=64, pattern=r"^[^\x00-\x1f]+$")
]
Descriptions = Annotated[tuple[_Description, ...], Field(max_length=50)]


class FetchingSettings(BaseModel):
    """A base class of `Settings`. `kneemetry.example.toml` describes each field."""

    fetch_method: Literal["c-move", "c-get"] = "c-move"
    catch_up_minutes: Annotated[float, Field(ge=0, le=1_440)] = 0
    catch_up_days: Annotated[int, Field(ge=1, le=MAX_CATCH_UP_DAYS)] = 2
    catch_up_modalities: Modalities = DEFAULT_MODALITIES
    catch_up_descriptions: Descriptions = ()
    backfill_studies_per_minute: Annotated[float, Field(ge=0.1, le=6_000)] = 30
    backfill_studies_in_flight: Annotated[int, Field(ge=1, le=20)] = 2
    backfill_reserve_gb: Annotated[float, Field(ge=0)] = 5
