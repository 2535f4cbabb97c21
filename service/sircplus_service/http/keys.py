"""Optional API keys."""

import hashlib
import hmac
from collections.abc import Sequence

from fastapi.requests import HTTPConnection
from fastapi.security import HTTPBearer
from pydantic import SecretStr

from sircplus_service.errors import UnauthorizedError


class ApiKeys(HTTPBearer):
    """A dependency that takes `Authorization: Bearer KEY` or `X-API-Key: KEY`."""

    def __init__(self, keys: Sequence[SecretStr], kind: str = "API key") -> None:
        super().__init__(scheme_name="apiKey", auto_error=False)
        self._kind = kind
        # Hashes all have one length, so that the comparison gives away none.
        self._hashes = [hashlib.sha256(key.get_secret_value().encode()).digest() for key in keys]

    async def __call__(self, request: HTTPConnection) -> None:
        bearer = await super().__call__(request)
        given = request.headers.get("x-api-key") or (bearer.credentials if bearer else "")
        hashed = hashlib.sha256(given.encode("latin-1")).digest()
        if not sum(hmac.compare_digest(hashed, known) for known in self._hashes):
            raise UnauthorizedError(
                f"The {self._kind} is missing or wrong. Send it as `Authorization: Bearer KEY`."
            )
