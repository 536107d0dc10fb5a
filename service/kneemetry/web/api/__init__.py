"""The routes and schemas of the REST API."""
