"""The `Analysis` base class, which is the extension point for new analyses, and its inputs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

from pydantic import JsonValue
from pydicom import Dataset

from kneemetry.analyses.editing import LandmarkFrames, apply_landmark_edits, restore_other_reports
from kneemetry.errors import ModelError, UnsuitableError
from kneemetry.imaging import HeaderLaterality, Laterality, Series, read_laterality
from kneemetry.inference import Bundle, Manifest, Models
from kneemetry.measurements import MEASUREMENT_SETS, AnalysisResult, Conventions, Landmark, Report, Side
from kneemetry.measurements.follow_up.comparison import update_follow_up
from kneemetry.measurements.impression import update_impression
from kneemetry.registry import REGISTRY


@dataclass(frozen=True)
class Hints:
    """User-supplied values for attributes that the images lack, and the measurement conventions to apply."""

    side: Side | None = None
    spacing_mm: float | None = None
    conventions: Conventions = field(default_factory=Conventions)
    companions: Sequence[Series] = ()
    """The series of the study that the analysis does not measure but accepts as context. `analyse_study` sets this."""

    def combine_stated_side(self, header: Dataset) -> HeaderLaterality:
        """Return the laterality values of `header` together with `self.side`. No source takes precedence."""
        from_user = {"user": Laterality(self.side.value)} if self.side else {}
        return HeaderLaterality(read_laterality(header).by_source | from_user)


class NetworkSpec(NamedTuple):
    """The input shape, landmarks and contract that an analysis requires. A manifest can have more contract keys."""

    shape: tuple[int, int, int]
    landmarks: Sequence[str]
    contract: Mapping[str, JsonValue]


class Analysis(ABC):
    """Base class of the analyses. Register each subclass in `kneemetry.registry`."""

    name: ClassVar[str]
    network_specs: ClassVar[Mapping[str, NetworkSpec]] = {}
    """The required networks, by name."""

    @cached_property
    def bundle_name(self) -> str:
        """The name of the model bundle that this analysis runs."""
        return REGISTRY[self.name].bundle

    @abstractmethod
    def get_rejection_reason(self, series: Series) -> str | None:
        """Return the reason why the headers of `series` exclude it from this analysis, or None.

        An implementation must not read pixels or load a model. The result must also be valid for an incomplete series,
        because images are routed as they arrive. `analyse_series` checks the slice count.
        """

    def accepts_companion(self, series: Series) -> bool:
        """Return whether `series`, which this analysis does not measure, belongs in `Hints.companions`."""
        return False

    @abstractmethod
    def analyse_series(self, study: Sequence[Series], models: Models, hints: Hints) -> AnalysisResult:
        """Measure the series in `study`, none of which has a rejection reason.

        Each series contributes to a report or is listed in `skipped`. An unusable series must not affect the others.
        """

    def measure_landmarks(
        self,
        study: Sequence[Series],
        landmarks: Mapping[str, Landmark],
        hints: Hints,
        previous: Report | None = None,
        other_reports: Sequence[Report] | None = None,
    ) -> Report:
        """Compute a report from user-supplied `landmarks`, without reading pixels.

        `landmarks` is the complete set. Landmarks that are unchanged from the previous report `previous` keep the
        model's uncertainty, and `hints.side` overrides the side of that report. `other_reports` holds the study's other
        reports, which the leg-length discrepancy requires. The default is the other leg that `previous` was computed
        with. Raise `UnsuitableError` if the landmarks are invalid.
        """
        measurement_set = MEASUREMENT_SETS[self.name]
        draft, landmark_frames = apply_landmark_edits(measurement_set, study, landmarks, hints.side, previous)
        other_reports = restore_other_reports(draft) if other_reports is None else other_reports
        report = self.compute_measurements(draft, landmark_frames, hints, other_reports)
        return update_impression(update_follow_up(report))

    def compute_measurements(
        self, draft: Report, landmark_frames: LandmarkFrames, hints: Hints, other_reports: Sequence[Report] = ()
    ) -> Report:
        """Return `draft` with the measurements that follow from its landmarks and its error model."""
        raise UnsuitableError(f"The landmarks of {self.name} cannot be edited.")

    def check_manifest(self, manifest: Manifest) -> str | None:
        """Return the reason why the bundle with `manifest` is incompatible with this analysis, or None."""
        label = f"Model {manifest.name} {manifest.version}"
        if manifest.name != self.bundle_name:
            return f"{label} is not a {self.bundle_name} model."
        for name, spec in self.network_specs.items():
            if (network := manifest.networks.get(name)) is None:
                return f"{label} has no {name} network."
            if network.landmarks != list(spec.landmarks):
                return f"{label} has other landmarks in its {name} network than {', '.join(spec.landmarks)}."
            mismatches = ["shape"] if network.shape != spec.shape else []
            mismatches += [key for key, value in spec.contract.items() if network.contract.get(key) != value]
            if mismatches:
                return (
                    f"{label} has a {name} network whose input specification differs from this version's in: "
                    f"{', '.join(mismatches)}. Train the model again."
                )
        return None

    def load_bundle(self, models: Models) -> Bundle:
        """Return the bundle of this analysis from `models`. Raise `ModelError` if it is incompatible."""
        bundle = models.get_bundle(self.bundle_name)
        if incompatibility := self.check_manifest(bundle.manifest):
            raise ModelError(incompatibility)
        return bundle
