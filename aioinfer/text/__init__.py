"""Between text and tokens: tokenizer, chat templates, detokenizer and stop strings."""
