"""A temporary service with a mock PACS and synthetic studies."""
