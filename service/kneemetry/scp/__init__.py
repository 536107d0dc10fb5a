"""The DICOM Storage SCP: association handling, access control and C-STORE."""
