"""The results of an analysis. Every output (JSON, SR, GSPS, key image) is generated from a `Report`."""

from typing import Any

from pydantic import ConfigDict, Field
from pydantic.json_schema import SkipJsonSchema

from kneemetry.measurements.calibration_basis import CalibrationBasis
from kneemetry.measurements.follow_up.records import FollowUp
from kneemetry.measurements.osteotomy.records import OsteotomyPlan, OsteotomyRequest
from kneemetry.measurements.records import FrozenRecord, Landmark, Matrix, Measurement, Pair, Side, Triple

_ERROR_MODEL_KEY = "basis"


class Projection(FrozenRecord):
    """The geometry with which a radiograph or a photo is measured."""

    matrix: Matrix
    """The homography from the stored image to the measurement frame."""
    perturbed_matrices: list[Matrix] = Field(default=[], validation_alias="tilts", serialization_alias="tilts")
    """`matrix` after a small step along each independent error of the geometry, such as a photo's tilt."""
    has_scale: bool = Field(validation_alias="to_scale", serialization_alias="to_scale")
    """Whether the unit of the measurement frame is a calibrated millimetre, so that lengths can be reported."""
    scale_note: str
    """The description of the calibration, or the reason why there is none."""
    basis: CalibrationBasis | None = None
    """The origin of the scale. It is None without a scale, and in the reports of releases before 0.7.0."""
    notes: list[str] = []


class AnatomicalFrame(FrozenRecord):
    """The axes of a knee that its bones define, as orthonormal directions in DICOM patient coordinates."""

    left: Triple
    posterior: Triple
    superior: Triple
    uncertainty_degrees: float
    """The half-width of the 95% interval of `superior` in the coronal plane."""
    series: list[str]
    """The Series Instance UIDs of the series in which the bones were segmented."""


class GrooveSection(FrozenRecord):
    """The trochlear groove in one axial plane of the anatomical frame."""

    height_mm: float
    """The distance above the distal ends of the condyles."""
    angle: Measurement
    """The sulcus angle on cartilage."""
    bone_angle: Measurement | None
    depth: Measurement
    """The depth of the groove on cartilage."""
    points: tuple[Landmark, Landmark, Landmark]
    """The lateral ridge, the floor and the medial ridge, on cartilage."""


class ContralateralLeg(FrozenRecord):
    """The landmarks of the other leg on a radiograph, with the standard deviations of the predicted ones."""

    landmarks: dict[str, Landmark]
    sds: dict[str, Pair]


class ErrorModel(FrozenRecord):
    """The data, other than landmarks, that recomputing a report requires.

    Lengths are in millimetres, in the measurement frame.
    """

    sds: dict[str, Pair] = {}
    """The (x, y) standard deviations of each landmark that is still at its predicted position."""
    correlated_errors: list[dict[str, Pair]] = Field(
        default=[], validation_alias="shared", serialization_alias="shared"
    )
    """Errors that move several landmarks together, as their shifts at one standard deviation."""
    landmark_errors: dict[str, str] = Field(default={}, validation_alias="doubts", serialization_alias="doubts")
    """The rejection reason for each missing landmark."""
    disputed: dict[str, str] = {}
    """The reason for each measurement that is withheld until a user moves one of its landmarks."""
    image_faults: dict[str, str] = {}
    """The reason for each measurement that a fault of the image falsifies. No edit of a landmark can repair it."""
    differences: dict[str, float] = {}
    """Each measurement's largest difference from another series. It is the minimum half-width until an edit."""
    rotation_degrees: float = Field(default=0.0, validation_alias="turn_degrees", serialization_alias="turn_degrees")
    """For MRI without an anatomical frame, the rotation of the measurement frame from the display orientation."""
    frame_errors: list[Triple] = []
    """Independent errors of the anatomical frame, as rotation vectors in radians at one standard deviation."""
    projection: Projection | None = None
    contralateral_leg: ContralateralLeg | None = None
    """The other leg as it was when the report was computed."""
    side_draft: dict[str, Any] | None = None
    """If the side is in doubt, the stored JSON of a draft for the side that the anatomy shows. A user can state it."""


class ImpressionEdit(FrozenRecord):
    """The text with which a reviewer replaced the generated impression."""

    text: str
    values_digest: str
    """The digest of the side, the values and the cuts for which `text` was written."""
    is_outdated: bool = False
    """Whether these have changed since. If so, the impression of the report is the generated one."""


class Report(FrozenRecord):
    """The result of one analysis for one side of one study. For radiographs, it covers one image."""

    model_config = ConfigDict(json_schema_serialization_defaults_required=True)

    analysis: str
    side: Side | None
    study: str
    impression: str = ""
    """The conclusion in a sentence or two, generated by rules unless a reviewer has edited it."""
    impression_edit: ImpressionEdit | None = None
    comment: str = ""
    """The remark of a reviewer."""
    measurements: dict[str, Measurement] = {}
    withheld: dict[str, str] = {}
    osteotomy: OsteotomyPlan | None = None
    """The plan for a leg. It is None for a normal leg without a request, a knee prosthesis or missing landmarks."""
    osteotomy_request: OsteotomyRequest | None = None
    """A surgeon's overrides of the proposed plan."""
    follow_up: FollowUp | None = None
    """The comparison with the same patient's latest earlier result for this side."""
    landmarks: dict[str, Landmark] = {}
    model: str
    images: list[str]
    """The images that the report refers to. The list includes every image with a landmark, and is never empty."""
    side_assumed: bool = False
    implants: list[str] = []
    """The prostheses that were recognised."""
    notes: list[str] = []
    frame: AnatomicalFrame | None = None
    """The frame in which an MRI report is measured. Without it, the landmarks are projected onto their slices."""
    slice_obliquity_degrees: float | None = None
    """The angle between the slices of the landmarks and the plane of `frame` in which the values are measured."""
    groove_profile: list[GrooveSection] = []
    """The sections of the trochlear groove from its top to the notch."""
    placed_by_hand: list[str] = []
    """The landmarks that a user placed or moved."""
    error_model: SkipJsonSchema[ErrorModel | None] = Field(
        default=None, exclude=True, repr=False, validation_alias=_ERROR_MODEL_KEY
    )

    @property
    def is_impression_edited(self) -> bool:
        """Whether `impression` is the text of a reviewer."""
        return self.impression_edit is not None and not self.impression_edit.is_outdated

    def to_stored_json(self) -> dict[str, Any]:
        """Return the JSON object for the database. Unlike all other outputs, it includes the error model."""
        stored_error_model = self.error_model and self.error_model.model_dump(mode="json")
        return self.model_dump(mode="json") | {_ERROR_MODEL_KEY: stored_error_model}


class SkippedInput(FrozenRecord):
    """A series or file that was not measured, and the reason."""

    source: str
    reason: str


class AnalysisResult(FrozenRecord):
    """The reports of one or more analyses, and the inputs that they skipped."""

    reports: list[Report] = []
    skipped: list[SkippedInput] = []
