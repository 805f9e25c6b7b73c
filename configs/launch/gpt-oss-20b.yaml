# One GPU of 24 GB or more.
model: openai/gpt-oss-20b
