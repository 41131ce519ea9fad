"""OpenAI's Responses API, as a translation to and from a conversation."""

from aioinfer.http.responses.handlers import response_routes

__all__ = ["response_routes"]
