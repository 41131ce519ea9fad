"""The request fields that constrain the reply to a schema, a regex, a choice or a grammar."""

from typing import Annotated, Any, Literal

import orjson
from msgspec import Meta, Struct, field

from aioinfer.api.unsupported import Extensions, Refused, unsupported
from aioinfer.errors import RequestError
from aioinfer.text.grammar import Choice, ContextFree, JsonObject, JsonSchema, Output, Regex

Schema = dict[str, Any] | bool
Choices = Annotated[list[str], Meta(min_length=1)]

UNSUPPORTED_KEYS = (
    "structural_tag",
    "whitespace_pattern",
    "disable_any_whitespace",
    "disable_additional_properties",
)


class NamedSchema(Struct):
    """A schema is enforced whatever `strict` says."""

    name: str | None = None
    schema: Schema | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: Schema | None = None
    """The Responses API and llama.cpp's clients put the schema here."""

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
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None


class StructuredOutputFields(Extensions, kw_only=True):
    """The fields that ask for structured output: OpenAI's, vLLM's old and new, and llama.cpp's."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    json_schema: Schema | str | None = None
    grammar: str | None = None
    guided_whitespace_pattern: Refused = None
    structural_tag: Refused = None

    def output(self) -> tuple[Output | None, str]:
        """Return the requested output format, if any, and the field that requests it."""
        name = "structured_outputs"
        outputs = self.structured_outputs or StructuredOutputs()
        for key in UNSUPPORTED_KEYS:
            if getattr(outputs, key):
                raise unsupported(f"{name}.{key}", "Leave it out.")
        asked: list[tuple[Output, str]] = [(JsonObject(), name)] if outputs.json_object else []
        if self.response_format and (output := self.response_format.to_output("response_format")):
            asked.append((output, "response_format"))
        for kind, value, source in (
            (JsonSchema, outputs.schema, name),
            (Regex, outputs.regex, name),
            (Choice, outputs.choice, name),
            (ContextFree, outputs.grammar, name),
            (JsonSchema, self.guided_json, "guided_json"),
            (Regex, self.guided_regex, "guided_regex"),
            (Choice, self.guided_choice, "guided_choice"),
            (ContextFree, self.guided_grammar, "guided_grammar"),
            (JsonSchema, self.json_schema, "json_schema"),
            (ContextFree, self.grammar or None, "grammar"),  # llama.cpp's clients send "" for none
        ):
            if value is not None:
                constraint: Any = _schema(value, source) if kind is JsonSchema else value
                asked.append((kind(constraint), source))
        if len(asked) > 1:
            first, second = (source for _, source in asked[:2])
            raise RequestError(f"`{first}` and `{second}` ask for two formats. Send one.", second)
        return asked[0] if asked else (None, "response_format")


def _schema(value: object, name: str) -> object:
    """Return a JSON Schema. As in vLLM, it may be sent as a string of JSON."""
    try:
        value = orjson.loads(value) if isinstance(value, str) else value
    except orjson.JSONDecodeError as error:
        raise RequestError(f"`{name}` is not valid JSON: {error}.", name) from None
    if not isinstance(value, dict | bool):
        raise RequestError(f"`{name}` is not a JSON Schema.", name)
    return value
