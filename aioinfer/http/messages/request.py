"""Anthropic's request, and its translation to a conversation, an output spec and options."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, json

from aioinfer.api.conversation import drop_old_reasoning
from aioinfer.api.options import (
    Count,
    CountOrAll,
    Fraction,
    Options,
    StopStrings,
    Temperature,
)
from aioinfer.api.scheduling import Int64, ShortStr
from aioinfer.api.tools import MAX_TOOLS, ToolName
from aioinfer.api.unsupported import Extensions, Refused, unsupported
from aioinfer.engine.request import OutputSpec
from aioinfer.errors import RequestError
from aioinfer.http.messages.turns import Content, MessagesTurn, to_messages
from aioinfer.text.chat import Conversation, Message, Tool
from aioinfer.text.grammar import JsonSchema

_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor")
"""The prefixes of the types of the tools that Anthropic's servers run."""


class MessagesTool(Struct):
    type: str | None = None
    name: ToolName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    input_examples: list[dict[str, Any]] | None = None
    allowed_callers: list[str] | None = None

    @property
    def is_hosted(self) -> bool:
        """Whether Anthropic's servers run the tool, or only code that they run may call it."""
        is_indirect = "direct" not in (self.allowed_callers or ["direct"])
        return is_indirect or (self.type or "").startswith(_HOSTED)

    def to_tool(self) -> Tool:
        if self.type not in (None, "custom"):
            raise RequestError(
                f"`tools` has one of the type {str(self.type)[:60]!r}, whose schema only "
                "Anthropic's models know. Send it with an `input_schema`, and no `type`.",
                "tools",
            )
        if self.name is None:
            raise RequestError("`tools` has one with no `name`.", "tools")
        examples = [f"Example input: {json.encode(x).decode()}" for x in self.input_examples or ()]
        return Tool(
            name=self.name,
            description="\n".join(filter(None, (self.description, *examples))) or self.description,
            parameters=self.input_schema,
            strict=bool(self.strict),
        )


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool | None = None


class MessagesThinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str | None = None
    budget_tokens: Count | None = None


class MessagesFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class MessagesOutputConfig(Struct):
    format: MessagesFormat | None = None
    effort: ShortStr | None = None
    task_budget: Any = None


class KeptThinking(Struct):
    type: str
    value: Annotated[int, Meta(ge=1)] = 1


class ContextEdit(Struct):
    type: str
    keep: KeptThinking | Literal["all"] | None = None


class ContextManagement(Struct):
    edits: list[ContextEdit] | None = None

    def thinking_turns(self) -> int | None:
        """How many of the latest replies keep their thinking, or None if all do."""
        turns = None
        for edit in self.edits or ():
            if not edit.type.startswith("clear_thinking"):
                # Claude Code recognizes the start of this message, and retries without the edit.
                raise RequestError(
                    f"aioinfer does not support the {edit.type[:60]!r} context management "
                    "strategy. Leave it out of `context_management`, and shorten `messages`.",
                    "context_management",
                    "unsupported_parameter",
                )
            keep = edit.keep or KeptThinking("thinking_turns")
            turns = None if keep == "all" or keep.type == "all" else keep.value
        return turns


class Resumption(Struct):
    """No reply offers a resumption token, so a request is refused only if it brings one."""

    token: str | None = None


class MessagesPrompt(Extensions, kw_only=True):
    """Unknown fields, such as `cache_control` and `metadata`, are ignored."""

    model: str | None = None
    messages: Annotated[list[MessagesTurn], Meta(min_length=1, max_length=8192)]
    system: Content = None
    tools: Annotated[list[MessagesTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: MessagesThinking | None = None
    output_config: MessagesOutputConfig | None = None
    output_format: MessagesFormat | None = None
    """The older name of `output_config.format`."""
    chat_template_kwargs: dict[str, Any] | None = None
    context_management: ContextManagement | None = None
    resumption: Resumption | None = None
    mcp_servers: Refused = None
    container: Refused = None
    compaction: Refused = None
    thread: Refused = None

    def conversation(self, omit_files: bool = False) -> Conversation:
        if self.output_config and self.output_config.task_budget:
            raise unsupported("output_config.task_budget", "Use `max_tokens`.")
        if self.resumption and self.resumption.token:
            raise unsupported("resumption.token", "Send the unfinished reply as the last turn.")
        deferred = self._deferred_tools()
        messages = to_messages(self.system, self.messages, deferred, omit_files)
        if messages[-1:] == [Message("assistant", "")]:  # an empty prefill
            messages.pop()
        if not messages:
            raise RequestError("`messages` has no content.", "messages")
        is_prefilled = messages[-1].role == "assistant"
        if messages[-1].tool_calls:
            raise RequestError("`messages` ends with a tool_use. Add its tool_result.", "messages")
        if self.context_management and (turns := self.context_management.thinking_turns()):
            if messages[-1].role == "user":  # the last user turn has no reply yet
                turns += 1
            messages = drop_old_reasoning(messages, turns)
        return Conversation(
            messages=messages,
            tools=[tool for tool in self._client_tools() if tool.name not in deferred],
            add_generation_prompt=not is_prefilled,
            continue_final_message=is_prefilled,
            variables=self._variables() | (self.chat_template_kwargs or {}),
        )

    def output_spec(self) -> OutputSpec:
        choice = self.tool_choice or MessagesToolChoice("auto")
        if choice.type == "tool" and choice.name is None:
            raise RequestError("`tool_choice` is of the type tool, and has no name.", "tool_choice")
        if choice.name and any(t.is_hosted and t.name == choice.name for t in self.tools or ()):
            message = "`tool_choice` forces a hosted tool, and no tool runs on this server."
            raise RequestError(message, "tool_choice")
        format, field = self._format()
        return OutputSpec(
            output=JsonSchema(format.schema) if format else None,
            output_field=field,
            tools=self._client_tools(),
            tool_choice="required" if choice.type in ("any", "tool") else choice.type,
            only_tool=choice.name if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
        )

    def _client_tools(self) -> list[Tool]:
        return [tool.to_tool() for tool in self.tools or () if not tool.is_hosted]

    def _deferred_tools(self) -> dict[str, Tool]:
        """The tools to leave out of the prompt until a search finds them, by name.

        No tool is deferred if the client has no tool of its own with which to search.
        """
        tools = self.tools or []
        has_hosted_search = any((tool.type or "").startswith("tool_search") for tool in tools)
        client_tools = [tool for tool in tools if not tool.is_hosted]
        if has_hosted_search or all(tool.defer_loading for tool in client_tools):
            return {}
        return {tool.name or "": tool.to_tool() for tool in client_tools if tool.defer_loading}

    def _format(self) -> tuple[MessagesFormat | None, str]:
        if not (self.output_config and self.output_config.format):
            return self.output_format, "output_format"
        if self.output_format:
            raise RequestError(
                "`output_config.format` and `output_format` are both set. Send one.",
                "output_format",
            )
        return self.output_config.format, "output_config.format"

    def _variables(self) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        for config in (self.output_config, *(turn.output_config for turn in self.messages)):
            if config and config.effort:  # the last effort wins
                variables["reasoning_effort"] = config.effort
        return variables


class MessagesRequest(MessagesPrompt, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    """The most tokens in the reply. More than fits is cut to what does."""
    min_tokens: Count | None = None
    stream: bool | None = None
    stop_sequences: StopStrings | None = None
    temperature: Temperature | None = None
    top_p: Fraction | None = None
    top_k: CountOrAll | None = None
    seed: Int64 | None = None

    def options(self) -> Options:
        return Options(
            model=self.model,
            max_tokens=self.max_tokens,
            min_tokens=self.min_tokens,
            thinking_token_budget=self.thinking.budget_tokens if self.thinking else None,
            stop=self.stop_sequences,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            priority=self.priority,
            cache_salt=self.cache_salt,
        )
