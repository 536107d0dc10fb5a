"""The two knee MRI analyses, which use the same networks and the same processing pipeline."""
