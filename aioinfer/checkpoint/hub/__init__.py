"""Downloads from the Hugging Face Hub: only what is needed, and only once."""
