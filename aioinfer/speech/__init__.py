"""Speech to text: from an audio file to clips, to the engine's requests, to a transcript."""
