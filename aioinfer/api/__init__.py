"""What HTTP and the library share: request fields, their limits, and their way to the engine."""
