"""The fields of a text completion, and their way to the engine's request."""

from aioinfer.api.options import Count, CountOrAll, Options, Prompts, or_default, prompt_list
from aioinfer.app.assembly import Model
from aioinfer.engine.request import OutputSpec, Request, check_choices


class CompletionRequest(Options, kw_only=True):
    prompt: Prompts
    max_tokens: Count | None = 16
    logprobs: CountOrAll | bool | None = None

    def is_whole_text(self) -> bool:
        """Whether the prompt is untruncated text, which `echo` can then return as it was sent."""
        return self._is_text() and self.truncate_prompt_tokens is None

    def is_framed(self) -> bool:
        """Whether the tokenizer adds special tokens, such as a BOS, to the prompt."""
        return self._is_text() and or_default(self.add_special_tokens, True)

    def _is_text(self) -> bool:
        return isinstance(self.prompt, str) or isinstance(self.prompt[0], str)


async def prepare(model: Model, body: CompletionRequest) -> Request:
    logprobs = None if body.logprobs is None or body.logprobs is False else int(body.logprobs)
    body.check(model, logprobs=logprobs)
    sent_prompts = prompt_list(body.prompt, "prompt")
    check_choices(len(sent_prompts) * (body.n or 1), "prompt")
    truncation = body.truncation(model)
    prompts = await model.prompter.from_prompts(
        sent_prompts, or_default(body.add_special_tokens, True), truncation
    )
    counts = {body.prompt_logprobs, logprobs if body.echo else None}
    prompt_logprobs = (
        -1 if -1 in counts else max((x for x in counts if x is not None), default=None)
    )
    request = body.to_request(model, prompts, "prompt", logprobs, prompt_logprobs)
    output, field = body.output()
    return await model.structured_outputs.for_text(
        request, OutputSpec(output=output, output_field=field)
    )
