"""What each field of a request means, its default, and its limit on the running server."""

from typing import NamedTuple

from aioinfer.api.structured_outputs import UNSUPPORTED_KEYS
from aioinfer.app.assembly import Model
from aioinfer.config.server import Config


class Field(NamedTuple):
    meaning: str
    default: str = ""
    """A name in braces is replaced with the served model's default."""


# The fields in the order of the page. `Struct.field` takes precedence over the plain name.
_FIELDS = {
    "input": Field("Text or token ids, or a list of either. Send this or `messages`."),
    "prompt": Field("Text or token ids, or a list of either."),
    "messages": Field("The conversation so far, oldest first."),
    "ResponseRequest.input": Field(
        "A user's text, or a list of items such as messages and tool outputs."
    ),
    "TokenizeRequest.prompt": Field("The text. Send this or `messages`."),
    "tokens": Field("The token ids."),
    "query": Field("What the documents are judged against."),
    "queries": Field("One text for all documents, or one for each."),
    "documents": Field('The texts to score. For images, send `{"content": [parts]}`.'),
    "text_1 data_1": Field("Another name for `queries`."),
    "text_2 data_2 items": Field("Another name for `documents`."),
    "file": Field("The recording: WAV, MP3, FLAC, Ogg, M4A, WebM or MP4."),
    "language": Field("The spoken language, as a code such as `de`.", "detected"),
    "languages": Field("The languages among which Whisper detects the spoken one.", "all"),
    "AudioRequest.prompt": Field("Text that guides the spelling and the style."),
    "keywords hotwords": Field("Words that are likely to be spoken, which join `prompt`."),
    "AudioRequest.response_format": Field("The form of the transcript.", "json"),
    "timestamp_granularities": Field("`verbose_json` always has segments, and never words."),
    "AudioRequest.include": Field("With `logprobs`, return each token's log-probability."),
    "to_language": Field("The language of a translation, which can only be English."),
    "AudioRequest.temperature": Field("How random sampling is. 0 takes the likeliest token.", "0"),
    "AudioRequest.max_completion_tokens": Field("The most tokens for each clip of 30 seconds."),
    "lora_name": Field("The name that requests give as their `model`."),
    "lora_path": Field("The adapter's folder on the server."),
    "load_inplace": Field("Replace an adapter that has this name.", "false"),
    "model": Field("A served name, or an adapter's.", "{model}"),
    "system instructions": Field("The system prompt."),
    "previous_response_id": Field("A stored response to continue."),
    "max_tokens max_output_tokens": Field("The most tokens in each reply.", "{max_tokens}"),
    "CompletionRequest.max_tokens": Field("The most tokens in each reply.", "16"),
    "max_completion_tokens": Field("OpenAI's newer name for `max_tokens`, which it overrules."),
    "min_tokens": Field("Nothing ends the reply sooner.", "0"),
    "stream": Field("Send the reply as server-sent events.", "false"),
    "stream_options": Field("Whether a stream also reports its usage."),
    "temperature": Field("How random sampling is. 0 takes the likeliest token.", "{temperature}"),
    "top_p": Field("Sample from the likeliest tokens that add up to this probability.", "{top_p}"),
    "top_k": Field("Sample from this many of the likeliest tokens. 0 and -1 keep all.", "{top_k}"),
    "min_p": Field("Drop tokens that are less likely than this share of the likeliest.", "{min_p}"),
    "seed": Field("Makes sampling repeatable.", "random"),
    "n": Field("The number of replies to each prompt.", "1"),
    "stop stop_sequences": Field("Strings that end the reply."),
    "tools": Field("The functions that the model may call."),
    "tool_choice": Field(
        "Whether the model may, must or must not call a tool, or which one.", "auto"
    ),
    "parallel_tool_calls": Field("Whether one reply may hold several calls.", "true"),
    "response_format text output_config": Field(
        "Makes the reply JSON, or JSON that follows a schema."
    ),
    "output_format": Field("The older name of `output_config.format`."),
    "structured_outputs": Field("Binds the reply to a schema, a regex, a choice or a grammar."),
    "guided_json guided_regex guided_choice guided_grammar": Field(
        "An older form of `structured_outputs`."
    ),
    "json_schema grammar": Field("llama.cpp's form of `structured_outputs`."),
    "verbosity": Field("How much the model says, if its template can tell it."),
    "context_management": Field("`clear_thinking` drops the thinking of older replies."),
    "reasoning_effort reasoning thinking": Field(
        "Whether and how hard the model thinks, if its template can tell it."
    ),
    "thinking_token_budget": Field("The think block is closed after this many tokens.", "no limit"),
    "include_reasoning": Field("Whether the reply holds the model's reasoning.", "true"),
    "presence_penalty": Field("Lowers each token that the reply already has.", "0"),
    "frequency_penalty": Field("Lowers each token by how often the reply has it.", "0"),
    "repetition_penalty": Field(
        "Above 1, lowers the tokens of the prompt and the reply.", "{repetition_penalty}"
    ),
    "logit_bias": Field("From token ids to what is added to their logits, up to 100 either way."),
    "allowed_token_ids": Field("The only tokens that may be sampled.", "all"),
    "bad_words": Field("Words that the reply may not have, with or without a space before them."),
    "stop_token_ids": Field("Tokens that end the reply."),
    "include_stop_str_in_output": Field("Keep the string or token that ended the reply.", "false"),
    "ignore_eos": Field("Go on past the model's end-of-sequence tokens.", "false"),
    "logprobs": Field("Return each token's log-probability.", "false"),
    "CompletionRequest.logprobs": Field(
        "Return each token's log-probability, with this many alternatives."
    ),
    "top_logprobs": Field("The alternatives to list for each token.", "0"),
    "logprob_token_ids": Field("The alternatives to list, in place of the likeliest."),
    "prompt_logprobs": Field("Score the prompt's tokens too, with this many alternatives."),
    "include": Field("With `message.output_text.logprobs`, return log-probabilities."),
    "echo": Field(
        "Put the prompt, or in chat the message being continued, before the reply.", "false"
    ),
    "store": Field("Keep the response in memory, for `previous_response_id`.", "true"),
    "metadata": Field("Your own labels, which are returned as they came."),
    "ChatRequest.documents TokenizeRequest.documents": Field(
        "Passages for a chat template that takes them."
    ),
    "chat_template_kwargs": Field("Variables for the chat template, such as `enable_thinking`."),
    "add_generation_prompt": Field(
        "End the prompt with the start of an assistant's turn.", "true, but false for pooling"
    ),
    "continue_final_message": Field("Continue the last message instead of answering it.", "false"),
    "add_special_tokens": Field(
        "Let the tokenizer add tokens such as BOS.", "true, but false for `messages`"
    ),
    "skip_special_tokens": Field("Leave special tokens out of the reply's text.", "true"),
    "truncate_prompt_tokens": Field("Keep this many of the prompt's tokens. -1 keeps what fits."),
    "truncation_side": Field("The side that truncation cuts.", "left, but right for pooling"),
    "media_io_kwargs": Field("How a video's frames are sampled. Needs --trust-request-mm-kwargs."),
    "mm_processor_kwargs": Field(
        "The image and video processors' settings. Needs --trust-request-mm-kwargs."
    ),
    "max_tokens_per_query max_tokens_per_doc": Field("Cut each such text to this many tokens."),
    "instruction": Field("The task, for a reranker that takes one."),
    "top_n": Field("Return only this many of the best documents.", "all"),
    "return_documents": Field("Repeat each document's text in the ranking.", "true"),
    "encoding_format": Field("Vectors as lists of numbers, or as base64.", "float"),
    "dimensions": Field("Keep this many of each vector's first values.", "all"),
    "embed_dtype endianness": Field("The form of base64 vectors, which are little-endian float32."),
    "task": Field("Whether vectors or scores of labels are wanted.", "the model's"),
    "use_activation activation normalize": Field(
        "Whether scores get their activation, and vectors a length of 1.", "the model's"
    ),
    "return_token_ids": Field("Also return the token ids of the prompt and the reply.", "false"),
    "return_tokens_as_token_ids": Field(
        "In log-probabilities, write tokens as `token_id:N`.", "false"
    ),
    "return_weight_versions": Field("Also say which weights made which tokens.", "false"),
    "token_ids": Field("The prompt."),
    "sampling_params": Field("The fields of /v1/completions, but for `prompt`."),
    "output_mode": Field("With `text`, the reply has text beside its token ids.", "tokens"),
    "request_ids": Field("Each is a request's X-Request-Id, or its reply's `id`.", "all"),
    "weight_dir": Field("A checkpoint's folder, as a whole path or within --weights-root."),
    "weight_version new_version": Field("The label that replies give to the weights."),
    "update_info": Field("vLLM's NCCL transfer, which is refused."),
    "return_token_strs": Field("Also return each token's spelling.", "false"),
    "return_prompt_text": Field("Also return the prompt as the template rendered it.", "false"),
    "priority": Field("Lower runs first, under --scheduling-policy priority.", "0"),
    "service_tier": Field("`flex` runs only on spare capacity. Other values change nothing."),
    "cache_salt": Field("Only requests with the same salt share cached prefixes."),
    "request_id": Field("Names the request in its reply and in the log.", "random"),
}
FIELDS = {name: field for names, field in _FIELDS.items() for name in names.split()}

_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
_LOGPROBS = "logprobs", "top_logprobs", "prompt_logprobs"
_ALL_LOGPROBS = 1 << 20  # what `--max-logprobs -1` stands for; a request may then send -1 too
_LENGTHS = "max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens"
_REFUSED_BY_VALUE = {
    "best_of",
    *(f"ResponseRequest.{x}" for x in ("n", "echo", "prompt_logprobs", "return_token_ids")),
    "ResponseRequest.logprob_token_ids",
    *(f"StructuredOutputs.{x}" for x in UNSUPPORTED_KEYS),
    *("InputMessage.function_call", "InputMessage.audio", "MessagesOutputConfig.task_budget"),
    *("prompt_cache_options", "resumption", "ResponseReasoningSettings.experimental"),
}


def key_of(struct: str, field: str) -> str:
    return own if (own := f"{struct}.{field}") in FIELDS else field


def is_refused(struct: str, field: str) -> bool:
    """Whether a field is refused by its handler, although its type is not `Refused`."""
    return bool({field, f"{struct}.{field}"} & _REFUSED_BY_VALUE)


def defaults_of(config: Config, model: Model | None) -> dict[str, object]:
    stated = model.checkpoint.sampling_defaults if model else {}
    defaults: dict[str, object] = {
        name: f"{stated.get(name, usual):g}" if model else "the model's"
        for name, usual in _SAMPLING.items()
    }
    reply = (int(stated.get("max_new_tokens", 0)) or "all that fit") if model else "the model's"
    # A model's name needs a key in /v1/models, and /docs is public.
    is_named = model is not None and not config.has_keys
    name = config.model_names[0] if is_named else "the first model that was made for the route"
    return defaults | {"model": name, "max_tokens": reply}


def bounds_of(config: Config, model: Model | None) -> dict[str, dict[str, int]]:
    """The limits of the integer fields for which the server allows less than their types do."""
    bounds: dict[str, dict[str, int]] = {}
    if config.max_logprobs < _ALL_LOGPROBS:
        bounds |= {name: {"minimum": 0, "maximum": config.max_logprobs} for name in _LOGPROBS}
    if model is not None:
        bounds |= {name: {"maximum": model.engine.limits.max_length} for name in _LENGTHS}
    return bounds
