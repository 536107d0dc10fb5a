"""Normalization of person names for comparison and search."""

import re
import unicodedata


def split_name(name: str) -> list[str]:
    """Return the words of `name` in lower case, without accents or apostrophes.

    The database stores these words, so a change to this function requires a migration.
    """
    characters = (
        character
        for character in unicodedata.normalize("NFKD", name.casefold())
        if not unicodedata.combining(character)
    )
    return re.findall(r"[^\W_]+", re.sub("['’]", "", "".join(characters)))
