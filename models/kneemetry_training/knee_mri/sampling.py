"""Sampling of short training stacks: mostly near a measured level, plus negative examples."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from kneemetry.analyses.knee_mri import contract
from kneemetry.analyses.knee_mri.contract import (
    COARSE_INPUT,
    LANDMARK_GROUPS,
    REFINER_INPUT,
    AnatomicalLevel,
    InputSpec,
    LandmarkGroup,
    SliceClass,
)
from kneemetry_training.knee_mri.synthesis import ground_truth
from kneemetry_training.knee_mri.synthesis.anatomy import KneeAnatomy
from kneemetry_training.knee_mri.synthesis.distance_fields import (
    Floats,
    Rng,
    build_rotation,
    generate_noise,
    sample_normal,
    to_column,
)
from kneemetry_training.knee_mri.synthesis.slab import LAYER_COUNT, SlabGeometry, TissueLabels
from kneemetry_training.knee_mri.synthesis.slices import CORONAL_AXES, SAGITTAL_AXES, LabelledSlice, PositionedKnee
from kneemetry_training.knee_mri.synthesis.tissues import KneeTissue

SLICE_SIZE = 208
PIXEL_MM = {COARSE_INPUT: 0.8, REFINER_INPUT: 0.45}
_OFFSET_RANGE_MM = {SliceClass.AXIAL: (-75, 85), SliceClass.SAGITTAL: (-58, 58)}
REFINER_SLICE_COUNTS = {
    contract.SULCUS: 7,
    contract.PROXIMAL_TROCHLEA: 4,
    contract.CONDYLES: 3,
    contract.WIDEST_PATELLA: 3,
    contract.TUBEROSITY: 4,
    contract.LONGEST_PATELLA: 7,
    contract.TROCHLEA: 3,
    contract.TENDON: 5,
}


class TrainingStack(NamedTuple):
    slices: list[LabelledSlice]
    step_mm: float
    along_limb: bool


class _StackPlan(NamedTuple):
    slice_class: SliceClass
    axes: Floats
    centre: Floats
    offset: float
    """The position of the middle of the stack along its normal."""
    slice_count: int


def iter_training_stacks(
    rng: Rng,
    anatomy: KneeAnatomy,
    input_spec: InputSpec,
    slice_counts: Mapping[LandmarkGroup, int] = REFINER_SLICE_COUNTS,
) -> Iterator[TrainingStack]:
    """Generate one random knee, and yield its short stacks and optional negative examples for `input_spec`.

    The refiner gets one stack for each group in `slice_counts`.
    """
    positioned_knee = PositionedKnee(rng, anatomy, abnormal=rng.random() < 0.42, rough=rng.random() < 0.5)
    is_coarse, pixel_mm = input_spec is COARSE_INPUT, PIXEL_MM[input_spec]
    plans = (
        _iter_coarse_plans(rng, positioned_knee)
        if is_coarse
        else _iter_refiner_plans(rng, positioned_knee, slice_counts)
    )
    for slice_class, axes, centre, offset, slice_count in plans:
        step_mm = rng.triangular(2.4, 3.6, 5.8)
        thickness = step_mm * rng.triangular(0.45, 0.9, 1.15)
        offsets = offset + step_mm * (np.arange(slice_count) - (slice_count - 1) / 2)
        slabs = [positioned_knee.build_slab(axes, centre, z, thickness, SLICE_SIZE, pixel_mm) for z in offsets.tolist()]
        yield TrainingStack(positioned_knee.label_stack(slice_class, slabs), step_mm, bool(abs(axes[2, 2]) < 0.7))
    if is_coarse and rng.random() < 0.6:
        slab = _sample_rotated_plane(rng)
        (rotated,) = positioned_knee.label_stack(SliceClass.OTHER, [slab])
        yield _repeat_negative(rng, rotated.labels)
    if rng.random() < (0.7 if is_coarse else 0.15):
        yield _repeat_negative(rng, _generate_non_knee_labels(rng, pixel_mm))


def _repeat_negative(rng: Rng, labels: TissueLabels) -> TrainingStack:
    """Return a stack of three shifted copies of `labels`."""
    shift = rng.integers(-3, 4, 2)
    slices = [LabelledSlice.from_negative(np.roll(labels, (sign * shift).tolist(), (0, 1))) for sign in (-1, 0, 1)]
    return TrainingStack(slices, contract.NEIGHBOUR_MM, rng.random() < 0.5)


def _iter_coarse_plans(rng: Rng, positioned_knee: PositionedKnee) -> Iterator[_StackPlan]:
    """Yield stacks near a landmark group, near the joint and at a random offset, and often a coronal stack."""
    for slice_class, groups in LANDMARK_GROUPS.items():
        nearby_offset = positioned_knee.compute_offset(groups[rng.integers(len(groups))]) + sample_normal(rng, 0, 6)
        low, high = _OFFSET_RANGE_MM[slice_class]
        offsets = [nearby_offset, rng.triangular(low, 5, high)]
        if slice_class is SliceClass.AXIAL:
            offsets.append(sample_normal(rng, -2, 9))
        for offset in offsets:
            axes, centre = positioned_knee.axes[slice_class], positioned_knee.centres[slice_class]
            yield _StackPlan(slice_class, axes, centre, offset, 5 if slice_class is SliceClass.AXIAL else 6)
    if rng.random() < 0.65:
        axes = positioned_knee.axes[SliceClass.AXIAL] @ build_rotation(2, sample_normal(rng, 0, 7)) @ CORONAL_AXES
        yield _StackPlan(SliceClass.OTHER, axes, to_column(rng.normal(0, 7, 3)), sample_normal(rng, 2, 13), 5)


def _iter_refiner_plans(
    rng: Rng, positioned_knee: PositionedKnee, slice_counts: Mapping[LandmarkGroup, int]
) -> Iterator[_StackPlan]:
    """Yield a stack near each landmark group in `slice_counts`.

    Axial slices are rotated so that the posterior condylar line is horizontal, as in the analysis.
    """
    axial_axes = positioned_knee.axes[SliceClass.AXIAL]
    medial, lateral = ground_truth.find_posterior_condyles(positioned_knee.knee, axial_axes)
    dx, dy, _ = (axial_axes.T @ (lateral - medial))[:, 0]
    axes = positioned_knee.axes | {
        SliceClass.AXIAL: axial_axes @ build_rotation(2, float(np.degrees(np.arctan2(dy, dx))))
    }
    for group, slice_count in slice_counts.items():
        centre = _estimate_group_centre(positioned_knee, group, (medial + lateral) / 2)
        offset = positioned_knee.compute_offset(group) + sample_normal(rng, 0, 2.5)
        if rng.random() < 0.1:
            centre, offset = centre + to_column(rng.normal(0, 12, 3)), offset + rng.normal(0, 12)
        yield _StackPlan(group.slice_class, axes[group.slice_class], centre, offset, slice_count)


def _estimate_group_centre(positioned_knee: PositionedKnee, group: LandmarkGroup, condyles: Floats) -> Floats:
    """Return the approximate mean position of the landmarks of `group`."""
    shifts = {contract.SULCUS: (2, -8, 0), contract.LONGEST_PATELLA: (0, 4, 0), contract.TENDON: (0, 2, 11)}
    if group is contract.CONDYLES:
        return condyles
    level = AnatomicalLevel.TROCHLEA_LIMIT if group is contract.TROCHLEA else group.levels[0]
    return positioned_knee.levels[level] + to_column(shifts.get(group, (0, 0, 0)))


def _sample_rotated_plane(rng: Rng) -> SlabGeometry:
    """Return an axial or sagittal slab that is rotated in plane by 70 to 290 degrees."""
    plane = (np.eye(3, dtype=np.float32), SAGITTAL_AXES)[rng.integers(2)] @ build_rotation(2, rng.uniform(70, 290))
    axes = build_rotation(rng.integers(3).item(), sample_normal(rng, 0, 12)) @ plane
    centre = to_column(rng.normal((0, 0, 15), (10, 18, 10)))
    return SlabGeometry(centre, axes, rng.uniform(2, 5), SLICE_SIZE, PIXEL_MM[COARSE_INPUT])


def _generate_non_knee_labels(rng: Rng, pixel_mm: float) -> TissueLabels:
    """Return the tissue labels of a random body part that is not a knee, with muscles, bones and cartilage."""
    rows, columns = (np.mgrid[:SLICE_SIZE, :SLICE_SIZE].astype(np.float32) - SLICE_SIZE / 2) * pixel_mm

    def sample_blob(radius: float, position_sd: float) -> Floats:
        (x, y), (a, b) = rng.normal(0, position_sd, 2).tolist(), build_rotation(2, rng.uniform(0, 180))[0, :2]
        u, v = a * (columns - x) + b * (rows - y), a * (rows - y) - b * (columns - x)
        radius_noise = 1 + 0.2 * generate_noise(rng, SLICE_SIZE, 1.5 * radius / pixel_mm)
        distance: Floats = np.sqrt((u / float(rng.choice([1, 1.3, 2, 4]))) ** 2 + v**2) - radius * radius_noise
        return distance

    labels, body = np.zeros((SLICE_SIZE, SLICE_SIZE), np.uint8), sample_blob(rng.uniform(35, 95), 7)
    layers = [(body, KneeTissue.SKIN), (body + 1.5, KneeTissue.FAT)]
    for _ in range(rng.integers(5, 16)):
        muscle = np.maximum(sample_blob(rng.uniform(7, 28), 32), body + 6)
        layers += [(muscle - 1, KneeTissue.DEEP_FAT), (muscle, KneeTissue.MUSCLE)]
    small_tissues = [KneeTissue.VESSEL, KneeTissue.FIBROUS, KneeTissue.PATELLAR_TENDON]
    for tissue in map(KneeTissue, rng.choice(small_tissues, 7).tolist()):
        layers.append((np.maximum(sample_blob(rng.uniform(1.5, 4), 32), body + 3), tissue))
    for _ in range(rng.integers(1, 6)):
        bone = np.maximum(sample_blob(rng.uniform(7, 30), 21), body + 7)
        cartilage_thickness = 3.5 * np.clip(generate_noise(rng, SLICE_SIZE, 35 / pixel_mm) + 0.3, 0, 1)
        layers += [
            (bone - 1.4 * cartilage_thickness, KneeTissue.FLUID),
            (bone - cartilage_thickness, KneeTissue.TIBIAL_CARTILAGE),
            (bone, KneeTissue.CORTEX),
        ]
        layers.append((bone + rng.uniform(0.5, 2.5), KneeTissue.TIBIA))
    for distance, tissue in layers:
        labels[distance < 0] = tissue
    return np.stack([np.roll(labels, divmod(layer, 2), (0, 1)) for layer in range(LAYER_COUNT)], -1)
