"""What the routes share: running a request in the engine, responses, errors and metrics."""
