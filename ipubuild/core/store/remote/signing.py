"""Ed25519 keys and signatures. PyNaCl is imported only by those who sign or check."""

import os
import re
from pathlib import Path

from ipubuild.core.errors import BuildError
from ipubuild.core.files import expand_home, read_file

_SECRET_PREFIX = "ed25519-secret:"
_SECRET_KEY = re.compile(f"{_SECRET_PREFIX}([0-9a-f]{{64}})".encode())
_PURPOSE = b"ipubuild record 1\n"  # So that a signature made for anything else is none here.


class Signer:
    def __init__(self, seed: bytes) -> None:
        from nacl.signing import SigningKey

        self._key = SigningKey(seed)
        self.public = f"ed25519:{bytes(self._key.verify_key).hex()}"

    def sign(self, data: bytes) -> str:
        """The public key, a space, and the signature."""
        return f"{self.public} {self._key.sign(_PURPOSE + data).signature.hex()}"


def is_believed(data: bytes, signed: str, trusted: tuple[str, ...]) -> bool:
    """With no trusted keys, everything is."""
    return not trusted or (signer_of(signed) in trusted and is_signed(data, signed))


def signer_of(signed: str) -> str:
    """As it claims."""
    return signed.partition(" ")[0]


def is_signed(data: bytes, signed: str) -> bool:
    from nacl.exceptions import BadSignatureError
    from nacl.signing import VerifyKey

    public, _, signature = signed.partition(" ")
    try:
        VerifyKey(bytes.fromhex(public.partition(":")[2])).verify(_PURPOSE + data, bytes.fromhex(signature))
    except (BadSignatureError, ValueError):
        return False
    return True


def default_file() -> Path:
    folder = expand_home(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "XDG_CONFIG_HOME")
    return folder / "ipubuild" / "signing.key"


def own_signer() -> Signer | None:
    """IPUBUILD_SIGNING_KEY is a key's file, or the key itself. No message quotes it."""
    given = os.environ.get("IPUBUILD_SIGNING_KEY", "").strip()
    if not given:
        return _read(default_file(), str(default_file())) if os.path.lexists(default_file()) else None
    if given.startswith(_SECRET_PREFIX):
        return _parse(os.fsencode(given), "IPUBUILD_SIGNING_KEY")
    return _read(expand_home(given, "IPUBUILD_SIGNING_KEY"), "the file that IPUBUILD_SIGNING_KEY names")


def generate(file: Path) -> tuple[str, bool]:
    """The public half of the key in `file`, and whether it is new. It never replaces a file."""
    if os.path.lexists(file):
        return _read(file, str(file)).public, False
    seed = os.urandom(32)
    file.parent.mkdir(parents=True, exist_ok=True)
    with os.fdopen(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as stream:
        stream.write(f"{_SECRET_PREFIX}{seed.hex()}\n")
    return Signer(seed).public, True


def _read(file: Path, where: str) -> Signer:
    try:
        return _parse(read_file(file, may_be_pipe=True), where)
    except OSError as error:
        raise BuildError(f"cannot read {where}: {error.strerror}") from None


def _parse(text: bytes, where: str) -> Signer:
    if not (match := _SECRET_KEY.search(text)):
        raise BuildError(f"{where} holds no secret key from `ipubuild keygen`")
    return Signer(bytes.fromhex(match[1].decode()))
