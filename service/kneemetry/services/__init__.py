"""Use cases shared by the REST API, the dashboard, the SCP, the workers and the command line."""
