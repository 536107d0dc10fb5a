"""Messages for request validation errors. They replace Pydantic's, which name Python types and regular expressions."""

from collections.abc import Mapping
from typing import Any, get_args

from pydantic_core.core_schema import ErrorType

from kneemetry.accounts.users import USER_NAME_PATTERN

_PYDANTIC_ERROR_TYPES = frozenset(get_args(ErrorType))
_TEMPLATE_BY_ERROR_TYPE = {
    "missing": "a value is required",
    "extra_forbidden": "there is no such field",
    "json_invalid": "the request is not valid JSON",
    "enum": "choose {expected}",
    "literal_error": "choose {expected}",
    "too_short": "give at least {min_length} of these",
    "too_long": "give at most {max_length} of these",
    "string_too_short": "enter at least {min_length} characters",
    "string_too_long": "enter at most {max_length} characters",
    "string_pattern_mismatch": "it has a character or a format that is not allowed",
    "string_unicode": "it has a character that is not allowed",
    "greater_than": "it must be above {gt}",
    "greater_than_equal": "the minimum is {ge}",
    "less_than": "it must be below {lt}",
    "less_than_equal": "the maximum is {le}",
    "finite_number": "enter a number",
    "date_past": "enter a date in the past",
}
_MESSAGE_BY_VALUE_TYPE = {
    "int": "enter a whole number",
    "float": "enter a number",
    "bool": "choose true or false",
    "string": "enter text",
    "date": "enter a date as YYYY-MM-DD",
    "datetime": "enter a time as YYYY-MM-DDThh:mm:ssZ",
    **dict.fromkeys(("list", "tuple", "set"), "give a list"),
    **dict.fromkeys(("dict", "model"), "give a JSON object"),
}
"""The key is the first word of an error type, such as `int_parsing` or `int_type`."""


def format_message(error: Mapping[str, Any]) -> str:
    """Return the message for one Pydantic `error`: a lower-case clause that can follow the name of the field."""
    error_type, context, message = error["type"], error.get("ctx", {}), str(error["msg"])
    if error_type == "value_error" or error_type not in _PYDANTIC_ERROR_TYPES:
        return message.removeprefix("Value error, ")
    if context.get("pattern") == USER_NAME_PATTERN:
        return "use 1 to 64 of a-z, 0-9 and . _ @ -, and start with a letter or a digit"
    if context.get("min_length") == 1:
        return "choose at least one" if isinstance(error.get("input"), list) else _TEMPLATE_BY_ERROR_TYPE["missing"]
    if context.get("field_type") == "Value":  # The length of a `SecretStr`.
        error_type = f"string_{error_type}"
    if template := _TEMPLATE_BY_ERROR_TYPE.get(error_type):
        return template.format_map(context)
    return _MESSAGE_BY_VALUE_TYPE.get(error_type.partition("_")[0], "the value is not valid")
