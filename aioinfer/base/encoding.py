"""Bytes as text: UTF-8, or what Windows saves, which is UTF-16 or has a byte order mark."""

import io
import json
from typing import BinaryIO


def open_text(file: BinaryIO) -> io.TextIOWrapper:
    """Bytes that are not UTF-8 become surrogates, for the reader to report where it finds them."""
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, "surrogateescape")


def to_utf8(data: bytes | bytearray) -> bytes | bytearray:
    """With no byte order mark. Plain UTF-8 is returned as it is, and unchecked."""
    text = open_text(io.BytesIO(data))
    return data if text.encoding == "utf-8" else text.read().encode(errors="surrogateescape")
