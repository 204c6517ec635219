"""HTTP and RTSP authentication: Digest (RFC 7616) if the server offers it, otherwise Basic (RFC 7617)."""

import base64
import hashlib
import secrets
from collections.abc import Sequence
from urllib.request import parse_http_list

_HASH_NAMES = {"MD5": "md5", "MD5-SESS": "md5", "SHA-256": "sha256", "SHA-256-SESS": "sha256"}


def _parse_challenge(challenge: str) -> dict[str, str]:
    pairs = (item.partition("=") for item in parse_http_list(challenge.partition(" ")[2]))
    return {name.strip().lower(): value.strip().strip('"') for name, _, value in pairs}


class Credentials:
    def __init__(self, user: str, password: str) -> None:
        self._user, self._password = user, password
        self._digest_challenge: dict[str, str] | None = None
        self._is_basic_offered = False
        self._nonce_count, self._client_nonce = 0, ""

    def set_challenges(self, challenges: Sequence[str]) -> None:
        digests = (
            _parse_challenge(challenge) for challenge in challenges if challenge.lower().startswith("digest")
        )
        self._digest_challenge = next(
            (challenge for challenge in digests if challenge.get("algorithm", "MD5").upper() in _HASH_NAMES),
            None,
        )
        self._is_basic_offered = any(challenge.lower().startswith("basic") for challenge in challenges)
        # A server may retain the session key of the first request, which depends on the client nonce.
        self._nonce_count, self._client_nonce = 0, secrets.token_hex(8)

    @property
    def has_supported_challenge(self) -> bool:
        return self._digest_challenge is not None or self._is_basic_offered

    def build_authorization(self, method: str, url: str) -> str | None:
        if self._digest_challenge is not None:
            return self._build_digest_authorization(self._digest_challenge, method, url)
        if self._is_basic_offered:
            return "Basic " + base64.b64encode(f"{self._user}:{self._password}".encode()).decode()
        return None

    def _build_digest_authorization(self, challenge: dict[str, str], method: str, url: str) -> str:
        algorithm = challenge.get("algorithm", "MD5").upper()

        def compute_hash(*parts: str) -> str:
            return hashlib.new(_HASH_NAMES[algorithm], ":".join(parts).encode()).hexdigest()

        echoed: dict[str, str] = {
            name: challenge[name] for name in ("realm", "nonce", "opaque") if name in challenge
        }
        quoted: dict[str, str] = {"username": self._user, **echoed, "uri": url}
        unquoted = {"algorithm": challenge["algorithm"]} if "algorithm" in challenge else {}
        nonces = [challenge.get("nonce", "")]
        if "auth" in challenge.get("qop", "").replace(" ", "").split(","):
            self._nonce_count += 1
            unquoted |= {"qop": "auth", "nc": f"{self._nonce_count:08x}"}
            quoted["cnonce"] = self._client_nonce
            nonces += [unquoted["nc"], quoted["cnonce"], "auth"]
        ha1 = compute_hash(self._user, challenge.get("realm", ""), self._password)
        if algorithm.endswith("-SESS"):
            quoted["cnonce"] = self._client_nonce
            ha1 = compute_hash(ha1, nonces[0], self._client_nonce)
        quoted["response"] = compute_hash(ha1, *nonces, compute_hash(method, url))
        parts = [f'{name}="{value}"' for name, value in quoted.items()]
        return "Digest " + ", ".join(parts + [f"{name}={value}" for name, value in unquoted.items()])
