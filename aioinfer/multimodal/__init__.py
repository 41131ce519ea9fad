"""Fetches and preprocesses a request's images, video and audio, and places them in its prompt."""
