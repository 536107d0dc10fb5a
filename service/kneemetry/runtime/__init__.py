"""Process entry points for the roles, their supervisor and the `doctor` diagnostics."""
