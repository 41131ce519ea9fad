"""Between text and tokens: the tokenizer, chat templates, stop strings, grammars and parsers.

Words that this package uses:

- mark: a string that structures a prompt or a reply, such as `<|im_end|>` or `</parameter>`. A mark
  may or may not be a single token. An opener starts a part of either, and a closer ends it.
- spelled: written in ordinary tokens, although the vocabulary has one token for the mark.
- thought: the reasoning block at the start of a reply. The answer is what follows it.
- block: a thought, a text or a call, in a reply that has marks around its text too.
- form: one `ToolFormat`, which is a model's main syntax for tool calls or a variant of it.
- turn: a message as the chat template gets it, which is a dict.
- shield: a string inside a mark that keeps the tokenizer from matching it. See `quoting`.
"""
