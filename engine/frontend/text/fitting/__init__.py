"""Fits a conversation to what a chat template can show, so that no part of it is lost."""
