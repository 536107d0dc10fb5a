"""The split of a data set into training and validation cases, and the examples of those cases."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from kneemetry.analyses import ANALYSES
from kneemetry.datasets import DataSet, DataSetCase, DataSetError, Split
from kneemetry.errors import UnreadableError, UnsuitableError
from kneemetry.evaluation.bundle_validation import list_bundle_analyses
from kneemetry.inference import Bundle
from kneemetry_training.engine.sample_buffer import Example, collate_examples
from kneemetry_training.finetune.model_spec import ModelSpec, PreparedCase

MIN_CASE_COUNT = 3
"""The minimum number of training cases that must contain a landmark or a prosthesis type for it to be trained."""
_RECOMMENDED_TRAINING_CASES, _RECOMMENDED_VALIDATION_PATIENTS = 20, 5
_MAX_LABEL_DISTANCE_MM = 20.0
"""A larger distance from the model's point is a labelling error, not a different landmark convention."""

ExampleBuilder = Callable[[PreparedCase], Mapping[str, Iterable[Example]]]
"""Returns the examples of a case, keyed by network name."""


def split_cases(data_set: DataSet, model: str) -> tuple[list[DataSetCase], list[DataSetCase]]:
    """Return the training cases and the validation cases for the bundle named `model`.

    If an analysis has too few validation patients, up to a fifth of its patients are moved to validation. Raise
    `DataSetError` if fewer than `MIN_CASE_COUNT` training cases remain.
    """
    analyses = [analysis.name for analysis in list_bundle_analyses(model)]
    cases = data_set.list_cases(Split.TRAIN, Split.VALIDATION, analyses=analyses)
    validation_patients = {case.patient for case in cases if case.split is Split.VALIDATION}
    for analysis in analyses:
        patients = {case.patient for case in cases if case.analysis == analysis}
        target_count = min(max(len(patients) // 5, 1), _RECOMMENDED_VALIDATION_PATIENTS)
        missing_count = target_count - len(patients & validation_patients)
        validation_patients.update(sorted(patients - validation_patients)[: max(missing_count, 0)])
    training = [case for case in cases if case.patient not in validation_patients]
    validation = [case for case in cases if case.patient in validation_patients]
    if len(training) < MIN_CASE_COUNT:
        raise DataSetError(
            f"Training needs {MIN_CASE_COUNT} cases for {model}, and one more patient for validation. "
            f"Excluding the test split, {data_set.directory} has {len(cases)}."
        )
    if moved_count := len({case.patient for case in validation if case.split is Split.TRAIN}):
        print(f"The validation split is too small. Training patients moved to validation: {moved_count}.")
    if len(training) < _RECOMMENDED_TRAINING_CASES or len(validation_patients) < _RECOMMENDED_VALIDATION_PATIENTS:
        print(
            f"Warning: Few cases. With fewer than {_RECOMMENDED_TRAINING_CASES} training cases or "
            f"{_RECOMMENDED_VALIDATION_PATIENTS} validation patients, expect a small improvement, wide intervals "
            "and unreliable validation metrics."
        )
    return training, validation


@dataclass
class ExampleSet:
    """The usable cases of one split, with their examples keyed by network name."""

    cases: list[DataSetCase] = field(default_factory=list)
    examples: defaultdict[str, list[Example]] = field(default_factory=lambda: defaultdict(list))
    implants: Counter[str] = field(default_factory=Counter)
    label_distances_mm: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def from_cases(
        cls,
        data_set: DataSet,
        cases: Sequence[DataSetCase],
        model_spec: ModelSpec,
        bundle: Bundle,
        example_builder: ExampleBuilder,
    ) -> ExampleSet:
        """Build the examples of `cases`. Exclude each unusable case and print the reason.

        Raise `DataSetError` if more than half of the cases are unusable.
        """
        example_set, reasons = cls(), Counter[str]()
        for case in track(cases, "Reading the cases", transient=True, console=Console(stderr=True)):
            try:
                example_set._add_case(case, _prepare_case(data_set, case, model_spec, bundle), example_builder)
            except (DataSetError, UnreadableError, UnsuitableError) as error:
                print(f"Excluded case {case.id}: {error}")
                reasons[str(error)] += 1
        if reasons.total() > len(cases) / 2:
            common_reason = reasons.most_common(1)[0][0]
            raise DataSetError(
                f"{reasons.total()} of {len(cases)} cases cannot be used. The most common reason is: {common_reason}"
            )
        return example_set

    def _add_case(self, case: DataSetCase, prepared_case: PreparedCase, example_builder: ExampleBuilder) -> None:
        for network, examples in example_builder(prepared_case).items():
            self.examples[network] += examples
        self.cases.append(case)
        self.implants.update(prepared_case.implants)
        for name, distance in prepared_case.label_distances_mm.items():
            self.label_distances_mm[name].append(distance)

    @property
    def patients(self) -> set[str]:
        return {case.patient for case in self.cases}

    def find_trainable_landmarks(self) -> set[str]:
        """Return the landmarks that at least `MIN_CASE_COUNT` cases label.

        Raise `DataSetError` if there is none, or if the median distance of one exceeds `_MAX_LABEL_DISTANCE_MM`.
        """
        trainable = {
            name: distances for name, distances in self.label_distances_mm.items() if len(distances) >= MIN_CASE_COUNT
        }
        if not trainable:
            raise DataSetError(f"No landmark is labelled in at least {MIN_CASE_COUNT} usable training cases.")
        misplaced = [name for name, distances in trainable.items() if np.median(distances) > _MAX_LABEL_DISTANCE_MM]
        if misplaced:
            raise DataSetError(
                f"In most cases, {', '.join(sorted(misplaced))} lie over {_MAX_LABEL_DISTANCE_MM:g} mm from the "
                "model's points. Check the landmark names: medial and lateral may be swapped."
            )
        return set(trainable)

    def sample_batch(self, network: str, batch_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the images and points of `batch_size` examples for `network`, sampled with replacement."""
        examples = self.examples[network]
        return build_batch([examples[index] for index in torch.randint(len(examples), (batch_size,)).tolist()], device)


def build_batch(examples: Sequence[Example], device: torch.device) -> tuple[Tensor, Tensor]:
    """Stack `examples` into float32 images and points on `device`."""
    images, points = collate_examples(examples)
    return images.to(device).float(), points.to(device)


def _prepare_case(data_set: DataSet, case: DataSetCase, model_spec: ModelSpec, bundle: Bundle) -> PreparedCase:
    series = data_set.read_series(case)
    if reason := ANALYSES[case.analysis].get_rejection_reason(series):
        raise UnsuitableError(reason)
    prepared_case = model_spec.prepare_case(case, series, bundle)
    if np.median(list(prepared_case.label_distances_mm.values()) or 0) > _MAX_LABEL_DISTANCE_MM:
        raise UnsuitableError(
            f"The landmarks lie far from the anatomy (median distance over {_MAX_LABEL_DISTANCE_MM:g} mm). "
            "Check the side of the case, and that x is the column."
        )
    return prepared_case
