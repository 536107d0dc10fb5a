"""Security checks and error responses that apply to every request."""
