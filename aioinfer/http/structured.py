"""The fields that ask for structured output: OpenAI's, vLLM's, and vLLM's older ones."""

from typing import Annotated, Any, Literal

import orjson
from msgspec import Meta, Struct, field

from aioinfer.errors import RequestError
from aioinfer.http.unsupported import Unsupported
from aioinfer.text.grammar import Choice, ContextFree, JsonObject, JsonSchema, Output, Regex

Schema = dict[str, Any] | bool
Choices = Annotated[list[str], Meta(min_length=1)]


class NamedSchema(Struct):
    """A schema is enforced whatever `strict` says."""

    name: str | None = None
    schema: Schema | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: Schema | None = None
    """Where the Responses API and llama.cpp's clients put it."""

    def to_output(self, name: str) -> Output | None:
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.type == "json_schema" and schema is None:
            raise RequestError(f"`{name}` is of the type json_schema, and has no schema.", name)
        if self.type == "text":
            return None
        return JsonObject() if schema is None else JsonSchema(schema)


class StructuredOutputs(Struct):
    schema: Schema | str | None = field(default=None, name="json")
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: Any = None
    whitespace_pattern: Any = None
    disable_additional_properties: bool | None = None


class Structured(Unsupported, kw_only=True):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    def output(self) -> tuple[Output | None, str]:
        """What is asked for, and by which field."""
        new, name = self.structured_outputs or StructuredOutputs(), "structured_outputs"
        for key in "structural_tag", "whitespace_pattern", "disable_additional_properties":
            if getattr(new, key):
                raise RequestError(
                    f"`{name}.{key}` is not supported.", name, "unsupported_parameter"
                )
        asked: list[tuple[Output, str]] = [(JsonObject(), name)] if new.json_object else []
        if self.response_format and (output := self.response_format.to_output("response_format")):
            asked.append((output, "response_format"))
        for kind, value, source in (
            (JsonSchema, new.schema, name),
            (Regex, new.regex, name),
            (Choice, new.choice, name),
            (ContextFree, new.grammar, name),
            (JsonSchema, self.guided_json, "guided_json"),
            (Regex, self.guided_regex, "guided_regex"),
            (Choice, self.guided_choice, "guided_choice"),
            (ContextFree, self.guided_grammar, "guided_grammar"),
        ):
            if value is not None:
                given: Any = _schema(value, source) if kind is JsonSchema else value
                asked.append((kind(given), source))
        if len(asked) > 1:
            first, second = (source for _, source in asked[:2])
            raise RequestError(f"`{first}` and `{second}` ask for two formats. Send one.", second)
        return asked[0] if asked else (None, "response_format")


def _schema(value: object, name: str) -> object:
    """vLLM also takes one as a string."""
    try:
        value = orjson.loads(value) if isinstance(value, str) else value
    except orjson.JSONDecodeError as error:
        raise RequestError(f"`{name}` is not valid JSON: {error}.", name) from None
    if not isinstance(value, dict | bool):
        raise RequestError(f"`{name}` is not a JSON Schema.", name)
    return value
