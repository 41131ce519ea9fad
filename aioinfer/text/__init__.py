"""Between text and tokens: tokenizer, chat templates, stop strings, grammars and parsers."""
