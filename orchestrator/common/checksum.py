"""This module computes the checksum of a stored file's fields."""

import json
import zlib
from collections.abc import Mapping
from typing import Any


def checksum(fields: Mapping[str, Any]) -> int:
    """Returns a CRC-32 that does not depend on the order of the fields or on the file's layout."""
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
