"""Outgoing connections: DICOM SCUs, HL7 over MLLP and webhooks."""
