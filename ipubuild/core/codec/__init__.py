"""The one codec, for artifacts, recipes and options.

An encoding is JSON with sorted keys. If the value holds arrays or bytes, a NUL follows, and then their raw
little-endian content, each aligned to 16 bytes. The JSON locates each with a dict whose "_at" is a number,
and there a value's own "_at" entries are wrapped in a list. Sets are sorted, and an instance carries its
class's name as "_type" where the annotation leaves a choice. Decoded arrays are read-only views of the data.
"""

import json
import math
from typing import Any, TypeVar, overload

from ipubuild.core.codec.reading import structure
from ipubuild.core.codec.writing import ALIGNMENT, pack, unstructure
from ipubuild.core.errors import BuildError

__all__ = ["ALIGNMENT", "decode", "encode", "structure", "unstructure"]

T = TypeVar("T")


def encode(value: Any, annotation: Any = None, where: str = "") -> bytes:
    plain = unstructure(value, annotation, where)
    try:
        return pack(plain)
    except (ValueError, RecursionError) as error:  # JSON has limits on digits and on depth.
        raise BuildError(f"Cannot encode {where or '$'}: {error}") from None


@overload
def decode(data: bytes, annotation: type[T], where: str = "") -> T: ...
@overload
def decode(data: bytes, annotation: Any, where: str = "") -> Any: ...
def decode(data: bytes, annotation: Any, where: str = "") -> Any:
    end = data.find(b"\0")
    start = end + ALIGNMENT - end % ALIGNMENT

    def fetch(header: dict[str, Any]) -> Any:
        if "_at" not in header:
            return header
        if isinstance(header["_at"], list):
            return header | {"_at": header["_at"][0]}
        at = start + header["_at"]
        if "_bytes" in header:
            return data[at : at + header["_bytes"]]
        import numpy as np

        return np.frombuffer(data, header["_array"], math.prod(header["shape"]), at).reshape(header["shape"])

    try:
        plain = json.loads(data) if end < 0 else json.loads(data[:end], object_hook=fetch)
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise BuildError(f"{where or 'The data'} is not valid: {error}") from None
    return structure(plain, annotation, where)
