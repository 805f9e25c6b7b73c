"""One module for each API. A route turns its body into prepared prompts and a response."""
