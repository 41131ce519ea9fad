"""Splits a multipart form that is already in memory.

aiohttp's reader takes only its own streams, and would copy an upload twice on the event loop.
"""

from collections.abc import Iterator
from email.parser import BytesHeaderParser

from aioinfer.errors import RequestError

MAX_PARTS = 256
_MAX_HEADER_BYTES = 8192
_END_OF_HEADERS = b"\r\n\r\n"


def form_parts(content_type: str, body: bytes | bytearray) -> Iterator[tuple[str, memoryview]]:
    """Yield the name and the content of each part."""
    parser = BytesHeaderParser()
    headers = parser.parsebytes(b"Content-Type: " + content_type.encode(errors="replace"))
    if headers.get_content_type() != "multipart/form-data" or not headers.get_boundary():
        raise RequestError("The body must be multipart/form-data, with the audio as `file`.")
    delimiter = b"\r\n--" + str(headers.get_boundary()).encode(errors="replace")
    start = _find(body, delimiter[2:], 0) + len(delimiter) - 2
    for _ in range(MAX_PARTS + 1):
        if body.startswith(b"--", start):
            return
        end = _find(body, delimiter, start)
        content = _find(body, _END_OF_HEADERS, start, min(end + 2, start + _MAX_HEADER_BYTES))
        headers = parser.parsebytes(bytes(body[start:content]).lstrip())
        name = headers.get_param("name", "", "Content-Disposition")
        yield str(name), memoryview(body)[content + len(_END_OF_HEADERS) : end]
        start = end + len(delimiter)
    raise RequestError(f"The form has more than {MAX_PARTS} fields.")


def _find(body: bytes | bytearray, mark: bytes, start: int, end: int | None = None) -> int:
    if (index := body.find(mark, start, end)) < 0:
        raise RequestError("The multipart body is cut short, or does not match its boundary.")
    return index
