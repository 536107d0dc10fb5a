"""Queries and state transitions for studies, jobs, revisions, deliveries and model bundles."""
