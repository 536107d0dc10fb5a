"""Settings, endpoints, roles, TLS and logging configuration."""
