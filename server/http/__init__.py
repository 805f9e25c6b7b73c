"""The HTTP server: its socket, uvicorn, middleware and the FastAPI application."""
