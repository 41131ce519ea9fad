"""Builds a request's grammar and output parser from its response format, tools and reasoning."""

from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from aioinfer.engine.request import OutputSpec, Request
from aioinfer.text.formats import Formats, Thinking
from aioinfer.text.grammar import Constraint, Grammars, ThinkingBudget
from aioinfer.text.parser import Parser, ReplyFormat, lead_at, thinking_at
from aioinfer.text.tokenizer import Tokenizer

_TAIL_TOKENS = 1024  # the end of a prompt that is searched for an unclosed think block


class _ReplyStart(NamedTuple):
    """Where a prompt leaves its reply."""

    formats: Formats
    thinking: Thinking
    lead: str = ""
    """What the prompt has of the opener of the reply's first block."""
    prefill: str = ""
    """What the prompt has of the answer's text."""


class StructuredOutputs:
    def __init__(self, tokenizer: Tokenizer, grammars: Grammars) -> None:
        self._tokenizer = tokenizer
        self._grammars = grammars

    async def for_text(self, request: Request, spec: OutputSpec) -> Request:
        """A text completion has no parser, and its grammar applies from the first token."""
        if spec.output is None:
            return request
        constraint = Constraint(output=spec.output, field=spec.output_field, is_continuation=True)
        return replace(request, output_spec=spec, grammar=await self._grammars.compile(constraint))

    async def for_chat(self, request: Request, spec: OutputSpec) -> Request:
        tools = spec.callable_tools()
        formats, thinking, lead, prefill = self._start_of_reply(request.prompts[0], spec.prefill)
        single = spec.only_tool is not None or not spec.parallel_calls
        forced = spec.only_tool is not None or spec.tool_choice == "required"
        is_limited = 0 < len(tools) < len(spec.tools) or any(tool.strict for tool in tools)
        has_grammar = forced or is_limited or spec.output is not None
        if thinking == "may" and (forced or spec.output is not None) and not formats.has_channels:
            # The grammar allows few first tokens. If a think tag were among them, even a model
            # that does not reason would often pick its "<".
            thinks = formats.thinks if spec.enable_thinking is None else spec.enable_thinking
            thinking = "may" if thinks else "never"
        tokens = spec.thinking_token_budget
        # A thinking budget could run out inside a tool call, which the grammar would not let end.
        # The grammar of blocks has calls only between them.
        calls_in_thought = not (has_grammar and (tokens is not None or formats.blocks))
        reply = ReplyFormat(
            formats,
            tools,
            thinking,
            single_call=single,
            only_calls=forced,
            calls_in_thought=calls_in_thought,
            has_grammar=has_grammar,
            has_output=spec.output is not None and not forced,
            lead=lead,
        )
        budget = None if tokens is None else ThinkingBudget.of(tokens, self._tokenizer, reply)
        parser = None if reply.is_plain else partial(Parser, reply)
        request = replace(
            request, output_spec=spec, is_chat=True, parser=parser, thinking_budget=budget
        )
        if not has_grammar:
            return request
        constraint = Constraint(
            output=spec.output,
            tools=tools,
            tool_choice="required" if forced else "auto",
            single_call=single,
            thinking=thinking,
            calls_in_thought=calls_in_thought,
            prefill="" if forced or spec.output is None else prefill,
            lead=lead,
            reasoning=None if formats is self._tokenizer.formats else formats.reasoning,
            field="tools" if forced or spec.output is None else spec.output_field,
        )
        return replace(request, grammar=await self._grammars.compile(constraint))

    async def restore(self, request: Request) -> Request:
        """Rebuild the grammar and the parser that `Request.portable` removed."""
        if (spec := request.output_spec) is None:
            return request
        return await (self.for_chat if request.is_chat else self.for_text)(request, spec)

    def close(self) -> None:
        self._grammars.close()

    def _start_of_reply(self, prompt: list[int], prefill: str) -> _ReplyStart:
        formats = self._tokenizer.formats
        if not (prefill or formats.reasoning or formats.has_channels or formats.blocks):
            return _ReplyStart(formats, "never")
        tail = self._tokenizer.decode(prompt[-_TAIL_TOKENS:])
        formats = formats.after(tail)
        if (thinking := thinking_at(tail, formats)) == "inside":
            return _ReplyStart(formats, thinking)
        if formats.reasoning and formats.reasoning.closer in prefill:
            prefill = prefill.partition(formats.reasoning.closer)[2].lstrip()
        if not tail[-1:].isspace():  # many templates trim a message
            prefill = prefill.rstrip()
        lead = lead_at(tail, formats)
        if formats.blocks and (prefill or lead == formats.blocks.opener):
            return _ReplyStart(formats, "never", formats.blocks.opener, prefill)
        return _ReplyStart(formats, "never" if prefill.strip() else thinking, lead, prefill)
