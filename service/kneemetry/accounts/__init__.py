"""Users, API tokens, sessions and the audit log."""
