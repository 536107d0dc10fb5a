"""The HTTP application: REST API, dashboard and Prometheus metrics."""
