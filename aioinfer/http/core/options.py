"""The request fields that the generating APIs share, and their meaning to the engine."""

from typing import Annotated, Any, Literal, TypeVar

import orjson
from msgspec import Meta, Struct, field

from aioinfer.app.assembly import Model
from aioinfer.engine.request import Request
from aioinfer.errors import NotFoundError, RequestError
from aioinfer.http.core.scheduling import Int64, Short
from aioinfer.http.core.unsupported import Extensions, Refused, unsupported
from aioinfer.specs.messages import SamplingParams
from aioinfer.text.grammar import Choice, ContextFree, JsonObject, JsonSchema, Output, Regex
from aioinfer.text.prompts import Truncation

T = TypeVar("T")

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
CountOrAll = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-1e300, le=1e300, description="Clamped to between -100 and 100.")]
Prompts = str | list[str | int | list[int]]
Schema = dict[str, Any] | bool
Choices = Annotated[list[str], Meta(min_length=1)]

_LOWEST_TEMPERATURE = 1e-5  # below it, float32 scores overflow and the draw is greedy anyway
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
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None


class Structured(Extensions, kw_only=True):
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
        """What is asked for, and by which field."""
        new, name = self.structured_outputs or StructuredOutputs(), "structured_outputs"
        for key in UNSUPPORTED_KEYS:
            if getattr(new, key):
                raise unsupported(f"{name}.{key}", "Leave it out.")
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
            (JsonSchema, self.json_schema, "json_schema"),
            (ContextFree, self.grammar or None, "grammar"),  # llama.cpp's clients send "" for none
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


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Options(Structured, kw_only=True):
    """Every field may be null, and unknown fields are ignored."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    best_of: int | None = None
    max_tokens: Count | None = None
    min_tokens: Count | None = None

    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_p: Fraction | None = None
    top_k: CountOrAll | None = None
    min_p: Fraction | None = None
    seed: Int64 | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    logit_bias: Annotated[dict[int, Bias], Meta(max_length=1024)] | None = None
    allowed_token_ids: Annotated[list[int], Meta(min_length=1, max_length=1 << 18)] | None = None

    thinking_token_budget: CountOrAll | None = None

    stop: Short | Annotated[list[Short], Meta(max_length=64)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=256)] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None

    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: CountOrAll | None = None
    truncation_side: Literal["left", "right"] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    echo: bool | None = None
    prompt_logprobs: Count | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    functions: Refused = None
    function_call: Refused = None
    web_search_options: Refused = None
    moderation: Refused = None
    modalities: Refused = None
    audio: Refused = None
    suffix: Refused = None
    prompt_embeds: Refused = None
    use_beam_search: Refused = None
    bad_words: Refused = None
    logits_processors: Refused = None
    logprob_token_ids: Refused = None
    repetition_detection: Refused = None
    return_weight_versions: Refused = None

    def check(self, model: Model, **alternatives: int | None) -> None:
        """All that can be refused before tokenizing. The keywords are counts of logprobs."""
        served_name(model, self.model)
        if self.best_of not in (None, self.n or 1):
            raise RequestError("`best_of` is not supported. Use `n`.", "best_of")
        if self.truncate_prompt_tokens == 0:
            raise RequestError("`truncate_prompt_tokens` cannot be 0.", "truncate_prompt_tokens")
        for name, count in (alternatives | {"prompt_logprobs": self.prompt_logprobs}).items():
            if (count or 0) > (most := model.config.max_logprobs):
                raise RequestError(f"`{name}` is over {most} (--max-logprobs).", name)

    def truncation(self, model: Model) -> Truncation | None:
        if (keep := self.truncate_prompt_tokens) is None:
            return None
        if keep == -1:
            keep = model.engine.limits.max_length - given(self.max_tokens, 1)
            if keep < 1:
                message = "`truncate_prompt_tokens` is -1, and `max_tokens` leaves no room for it."
                raise RequestError(message, "max_tokens")
        return Truncation(keep, self.truncation_side or "left")

    def to_request(
        self,
        model: Model,
        prompts: list[list[int]],
        prompt_field: str,
        logprobs: int | None,
        prompt_logprobs: int | None,
    ) -> Request:
        default = model.checkpoint.sampling_defaults.get
        temperature = given(self.temperature, default("temperature", 1))
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        biases = (self.logit_bias or {}).items()
        return Request(
            prompts=prompts,
            prompt_field=prompt_field,
            n=self.n or 1,
            max_tokens=self.max_tokens,
            sampling=SamplingParams(
                temperature=temperature if temperature >= _LOWEST_TEMPERATURE else 0,
                top_k=max(0, given(self.top_k, int(default("top_k", 0)))),
                top_p=given(self.top_p, default("top_p", 1)),
                min_p=given(self.min_p, default("min_p", 0)),
                repetition_penalty=given(self.repetition_penalty, default("repetition_penalty", 1)),
                frequency_penalty=self.frequency_penalty or 0,
                presence_penalty=self.presence_penalty or 0,
                biases={token: max(-100, min(bias, 100)) for token, bias in biases},
                min_tokens=self.min_tokens or 0,
                logprobs=logprobs,
                prompt_logprobs=prompt_logprobs,
            ),
            allowed_token_ids=self.allowed_token_ids or (),
            seed=self.seed,
            stop=tuple(filter(None, stops)),
            stop_token_ids=frozenset(self.stop_token_ids or ()),
            ignore_eos=bool(self.ignore_eos),
            include_stop=bool(self.include_stop_str_in_output),
            skip_special_tokens=given(self.skip_special_tokens, True),
            adapter=adapter_name(model, self.model),
            priority=self.priority or 0,
            cache_salt=self.scoped_salt(),
        )


def given(value: T | None, default: T) -> T:
    return default if value is None else value


def served_name(model: Model, asked: str | None) -> str:
    """Refuses a name that is not served."""
    return model.name_of(adapter_name(model, asked))


def adapter_name(model: Model, asked: str | None) -> str | None:
    """None for the model itself."""
    names, adapters = model.config.model_names, model.engine.adapters
    if not asked or asked in names:
        return None
    if asked in adapters:
        return asked
    known = " or ".join([*map(repr, names), *["an adapter of /v1/models"] * any(adapters)])
    raise NotFoundError(
        f"The model {asked[:200]!r} is not served here. Use {known}.",
        "model",
        "model_not_found",
    )


def prompt_list(given: str | list[Any], field: str) -> list[Any]:
    """All strings, or all lists of token ids."""
    items = [given] if isinstance(given, str) else given
    kinds = set(map(type, items))
    if len(kinds) != 1:
        raise RequestError(
            f"`{field}` must be a string, or a list of strings, of token ids, or of lists of them.",
            field,
        )
    return [items] if int in kinds else items
