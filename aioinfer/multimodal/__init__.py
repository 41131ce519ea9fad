"""Image inputs: fetches and preprocesses a request's images, and places them in its prompt."""
