"""The request fields that chat and text completions share, and their meaning to the engine."""

from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct

from aioinfer.app import Model
from aioinfer.engine.request import Request
from aioinfer.errors import NotFoundError
from aioinfer.messages import Sampling

T = TypeVar("T")

Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
TokenCount = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Stop = Annotated[str, Meta(max_length=1024)]

_LOWEST_TEMPERATURE = 1e-5  # below it, float32 scores overflow and the draw is greedy anyway


class StreamOptions(Struct):
    include_usage: bool | None = None


class Options(Struct, kw_only=True):
    """Every field may be null, and unknown fields are ignored."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: TokenCount | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    min_p: Fraction | None = None
    seed: Int64 | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=64)] | None = None
    ignore_eos: bool | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None

    def to_request(self, model: Model, prompts: list[list[int]], **fields: Any) -> Request:
        defaults = model.checkpoint.sampling_defaults
        temperature = given(self.temperature, defaults.get("temperature", 1))
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return Request(
            prompts=prompts,
            n=self.n or 1,
            sampling=Sampling(
                temperature=temperature if temperature >= _LOWEST_TEMPERATURE else 0,
                top_k=max(0, given(self.top_k, int(defaults.get("top_k", 0)))),
                top_p=given(self.top_p, defaults.get("top_p", 1)),
                min_p=given(self.min_p, defaults.get("min_p", 0)),
            ),
            seed=self.seed,
            stop=tuple(filter(None, stops)),
            ignore_eos=bool(self.ignore_eos),
            **fields,
        )


def given(value: T | None, default: T) -> T:
    return default if value is None else value


def served_name(model: Model, asked: str | None) -> str:
    names = model.config.model_names
    if asked and asked not in names:
        raise NotFoundError(
            f"The model {asked[:200]!r} is not served here. Use {' or '.join(map(repr, names))}.",
            "model",
            "model_not_found",
        )
    return names[0]
