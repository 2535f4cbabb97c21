"""One spelling for the names of classes and files."""

import unicodedata
from typing import Annotated

from pydantic import AfterValidator


def composed(name: str) -> str:
    """The name in Unicode NFC, since macOS stores accents as separate characters."""
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())


# Also for what a bundle answered, since an older one's classes may not be composed.
ClassName = Annotated[str, AfterValidator(composed)]
