"""Translates the config.json of each kind of draft model into a `DraftArchitecture`."""
