"""Images in requests: from a URL to pixels, and from a conversation to tokens with their spans."""
