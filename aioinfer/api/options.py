"""The request fields that the generating APIs share, and their meaning to the engine."""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

from aioinfer.api.scheduling import Int64, ShortStr
from aioinfer.api.structured_outputs import StructuredOutputFields
from aioinfer.api.unsupported import Refused
from aioinfer.app.assembly import Model
from aioinfer.base.fairness import CLIENT
from aioinfer.engine.request import Request, check_size
from aioinfer.errors import NotFoundError, RequestError
from aioinfer.loader.media_settings import MediaSettings
from aioinfer.specs.messages import SamplingParams
from aioinfer.text.prompts import Truncation

T = TypeVar("T")

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
CountOrAll = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(gt=0, le=1e6)]
Bias = Annotated[float, Meta(ge=-1e300, le=1e300, description="Clamped to between -100 and 100.")]
Prompts = str | list[str | int | list[int]]
Temperature = Annotated[float, Meta(ge=0, le=1e6)]
StopStrings = Annotated[list[ShortStr], Meta(max_length=64)]

# Below this temperature, float32 logits overflow, and sampling is as good as greedy anyway.
_MIN_TEMPERATURE = 1e-5
_MAX_BAD_WORD_CHARACTERS = 8192  # they are tokenized on the event loop


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Options(StructuredOutputFields, kw_only=True):
    """Every field may be null, and unknown fields are ignored."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    best_of: int | None = None
    max_tokens: Count | None = None
    min_tokens: Count | None = None

    temperature: Temperature | None = None
    top_p: Fraction | None = None
    top_k: CountOrAll | None = None
    min_p: Fraction | None = None
    seed: Int64 | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    logit_bias: Annotated[dict[int, Bias], Meta(max_length=1024)] | None = None
    allowed_token_ids: Annotated[list[int], Meta(min_length=1, max_length=1 << 18)] | None = None
    bad_words: Annotated[list[ShortStr], Meta(max_length=1024)] | None = None

    thinking_token_budget: CountOrAll | None = None

    stop: ShortStr | StopStrings | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=256)] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None

    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: CountOrAll | None = None
    truncation_side: Literal["left", "right"] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = None
    echo: bool | None = None
    prompt_logprobs: CountOrAll | None = None
    logprob_token_ids: Annotated[list[int], Meta(max_length=256)] | None = None
    return_token_ids: bool | None = None
    return_weight_versions: bool | None = None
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
    logits_processors: Refused = None
    repetition_detection: Refused = None

    @property
    def media_settings(self) -> MediaSettings:
        return MediaSettings(self.mm_processor_kwargs, self.media_io_kwargs)

    def check(self, model: Model, **logprob_counts: int | None) -> None:
        """Refuse what can be refused before tokenizing.

        `logprob_counts` maps the API's own fields to the number of alternatives that each asks for.
        """
        served_name(model, self.model)
        if self.best_of not in (None, self.n or 1):
            raise RequestError("`best_of` is not supported. Use `n`.", "best_of")
        if self.truncate_prompt_tokens == 0:
            raise RequestError("`truncate_prompt_tokens` cannot be 0.", "truncate_prompt_tokens")
        for name, count in (logprob_counts | {"prompt_logprobs": self.prompt_logprobs}).items():
            if (_num_alternatives(model, count) or 0) > (limit := model.config.max_logprobs):
                hint = " For -1, which lists every token, set that to -1." if count == -1 else ""
                raise RequestError(f"`{name}` is over {limit} (--max-logprobs).{hint}", name)

    def thinking_budget(self) -> int | None:
        return None if self.thinking_token_budget == -1 else self.thinking_token_budget

    def truncation(self, model: Model) -> Truncation | None:
        if (keep := self.truncate_prompt_tokens) is None:
            return None
        if keep == -1:
            keep = model.engine.limits.max_length - or_default(self.max_tokens, 1)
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
        temperature = or_default(self.temperature, default("temperature", 1))
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        biases = (self.logit_bias or {}).items()
        listed = tuple(dict.fromkeys(self.logprob_token_ids or ()))
        if listed and logprobs is None:
            raise RequestError("`logprob_token_ids` needs `logprobs`.", "logprob_token_ids")
        return Request(
            prompts=prompts,
            prompt_field=prompt_field,
            n=self.n or 1,
            max_tokens=self.max_tokens,
            sampling=SamplingParams(
                temperature=temperature if temperature >= _MIN_TEMPERATURE else 0,
                top_k=max(0, or_default(self.top_k, int(default("top_k", 0)))),
                top_p=or_default(self.top_p, default("top_p", 1)),
                min_p=or_default(self.min_p, default("min_p", 0)),
                repetition_penalty=or_default(
                    self.repetition_penalty, default("repetition_penalty", 1)
                ),
                frequency_penalty=self.frequency_penalty or 0,
                presence_penalty=self.presence_penalty or 0,
                biases={token: max(-100, min(bias, 100)) for token, bias in biases},
                min_tokens=self.min_tokens or 0,
                bad_words=_bad_word_tokens(model, self.bad_words) if self.bad_words else (),
                logprobs=len(listed) or _num_alternatives(model, logprobs),
                logprob_token_ids=listed,
                prompt_logprobs=_num_alternatives(model, prompt_logprobs),
            ),
            allowed_token_ids=self.allowed_token_ids or (),
            seed=self.seed,
            stop=tuple(filter(None, stops)),
            stop_token_ids=frozenset(self.stop_token_ids or ()),
            ignore_eos=bool(self.ignore_eos),
            include_stop=bool(self.include_stop_str_in_output),
            skip_special_tokens=or_default(self.skip_special_tokens, True),
            adapter=adapter_name(model, self.model),
            priority=self.priority or 0,
            cache_salt=self.scoped_salt(),
        )


def _num_alternatives(model: Model, count: int | None) -> int | None:
    return model.checkpoint.spec.vocab_size if count == -1 else count


def _bad_word_tokens(model: Model, words: list[str]) -> tuple[tuple[int, ...], ...]:
    """Tokenize each word as it starts a line, and as it follows a space."""
    bare = [word.lstrip(" ") or word for word in words]
    check_size(sum(map(len, bare)), _MAX_BAD_WORD_CHARACTERS, "banned characters", "bad_words")
    encoded = model.tokenizer.encode_all([*bare, *(f" {word}" for word in bare)], False)
    if not all(encoded[: len(bare)]):
        raise RequestError("`bad_words` has a word with no tokens.", "bad_words")
    return tuple(dict.fromkeys(map(tuple, filter(None, encoded))))


def or_default(value: T | None, default: T) -> T:
    return default if value is None else value


def served_name(model: Model, asked: str | None) -> str:
    """Return the name that a reply carries, or raise a 404 if the model is not served."""
    return model.name_of(adapter_name(model, asked))


def adapter_name(model: Model, asked: str | None) -> str | None:
    """Return the adapter that a request's `model` names, or None for the base model."""
    names = model.config.model_names
    adapters = model.engine.adapters
    client = CLIENT.get()
    may_use_base = client.may_use(*names)
    if may_use_base and (not asked or asked in names):
        return None
    if asked and asked in adapters and client.may_use(asked):
        return asked
    # What the API key may not use looks like what is not served.
    known = " or ".join(map(repr, names)) if may_use_base else "a name from /v1/models"
    if may_use_base and any(client.may_use(adapter.name) for adapter in adapters):
        known += " or an adapter of /v1/models"
    problem = f"The model {asked[:200]!r} is not served here" if asked else "`model` is missing"
    raise NotFoundError(f"{problem}. Use {known}.", "model", "model_not_found")


def prompt_list(prompts: str | list[Any], field: str) -> list[Any]:
    """Normalize one prompt or several to a list of strings, or to a list of lists of token ids."""
    items = [prompts] if isinstance(prompts, str) else prompts
    kinds = set(map(type, items))
    if len(kinds) != 1:
        raise RequestError(
            f"`{field}` must be a string, or a list of strings, of token ids, or of lists of them.",
            field,
        )
    return [items] if int in kinds else items
