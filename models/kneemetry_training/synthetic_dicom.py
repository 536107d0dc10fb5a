"""DICOM headers for synthetic images."""

from pydicom import Dataset, FileMetaDataset, uid

_COMMON_ATTRIBUTES = {
    "PatientBirthDate": "19600101",
    "PatientSex": "O",
    "StudyID": "1",
    "StudyDate": "20250101",
    "StudyTime": "120000",
    "ReferringPhysicianName": "",
    "Manufacturer": "Synthetic",
    "SeriesNumber": 1,
    "InstanceNumber": 1,
}


def derive_uid(*names: object) -> uid.UID:
    """Return a UID that is a deterministic function of `names`."""
    return uid.generate_uid(entropy_srcs=["kneemetry", *map(str, names)])


def build_instance(study_name: str, **attributes: object) -> Dataset:
    """Return a header with `attributes`, whose UIDs are derived from `study_name` and its series and instance
    numbers.
    """
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    for keyword, value in (_COMMON_ATTRIBUTES | attributes).items():
        setattr(dataset, keyword, value)
    dataset.StudyInstanceUID = derive_uid(study_name)
    dataset.SeriesInstanceUID = derive_uid(study_name, " series ", dataset.SeriesNumber)
    dataset.SOPInstanceUID = derive_uid(study_name, " series ", dataset.SeriesNumber, " image ", dataset.InstanceNumber)
    return dataset
