"""One short file for each model family, which turns its config.json into an `Architecture`."""
