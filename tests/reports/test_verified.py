"""Results that a reviewer has verified."""

from datetime import UTC, datetime

import highdicom as hd
import numpy as np
import pytest
from pydicom.valuerep import DT

import factories as make
from kneemetry.imaging import Series
from kneemetry.reports import Verifier
from reports.test_content import encode_and_read, extract_text
from reports.test_validity import encode_and_validate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
VERIFIED_AT = datetime(2026, 3, 4, 5, 6, 7, tzinfo=UTC)


@pytest.mark.needs("dciodvfy", "dsrdump", "dcmpschk")
@pytest.mark.parametrize("withdrawn", [False, True])
@pytest.mark.parametrize(
    "signer", [("Zoë Strauß", "St Mary's"), ("Иванова\\А=Б\n" + "x" * 70, ""), ("山田 太郎", "病院")]
)
def test_a_verified_result_is_valid(tmp_path, signer, withdrawn):
    series = Series.from_datasets(*make.build_mr_series())
    report = make.build_trochlea_report(series)
    predecessor = encode_and_read(report, series)[0]
    encode_and_validate(
        tmp_path, report, series, predecessor=predecessor, withdrawn=withdrawn, verifier=Verifier(*signer, VERIFIED_AT)
    )


def test_every_object_names_the_verifier():
    series = Series.from_datasets(*make.build_mr_series())
    report = make.build_trochlea_report(series)
    document, state, image = encode_and_read(report, series, verifier=Verifier("Zoë Strauß", "St Mary's", VERIFIED_AT))
    flags = document.CompletionFlag, document.VerificationFlag, document.PreliminaryFlag
    assert flags == ("COMPLETE", "VERIFIED", "FINAL")
    (observer,) = document.VerifyingObserverSequence
    assert (observer.VerifyingOrganization, DT(observer.VerificationDateTime)) == ("St Mary's", VERIFIED_AT)
    contexts = hd.sr.EnhancedSR.from_dataset(document).content.get_observer_contexts()
    assert [context.observer_type.meaning for context in contexts] == ["Device", "Person"]
    for text in (extract_text(document), extract_text(state), image.DerivationDescription):
        assert "Verified by Zoe Strauss, St Mary's" in text
        assert "preliminary" not in text
    assert not np.array_equal(image.pixel_array, encode_and_read(report, series)[-1].pixel_array)


@pytest.mark.parametrize(
    ("character_set", "patient", "name", "expected"),
    [
        (None, "Doe^Jo", "Zoë Strauß", "ISO_IR 100"),
        ("ISO_IR 100", "Strauß^Émile", "Łukasz Żak", "ISO_IR 192"),
        ("ISO_IR 144", "Иванов^Иван", "Анна Петрова", "ISO_IR 144"),
        ("ISO_IR 144", "Иванов^Иван", "Zoë Strauß", "ISO_IR 192"),
        ("ISO_IR 13", "ﾔﾏﾀﾞ^ﾀﾛｳ", "山田 花子", "ISO_IR 192"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎", "Zoë Strauß", "ISO_IR 192"),
        ("GB18030", "王^小东", "Zoë Strauß", "GB18030"),
    ],
)
def test_patient_and_verifier_names_are_encodable(character_set, patient, name, expected):
    slices = make.build_mr_series(SpecificCharacterSet=character_set, PatientName=patient)
    series = Series.from_datasets(*map(make.round_trip_dataset, slices))
    document, *others = encode_and_read(
        make.build_trochlea_report(series), series, verifier=Verifier(name, name, VERIFIED_AT)
    )
    (observer,) = document.VerifyingObserverSequence
    assert (observer.VerifyingObserverName.family_name, observer.VerifyingOrganization) == (name, name)
    assert document.SpecificCharacterSet == expected
    assert {str(dataset.PatientName) for dataset in (document, *others)} == {patient}
    assert all(dataset.SpecificCharacterSet == (character_set or "ISO_IR 100") for dataset in others)
