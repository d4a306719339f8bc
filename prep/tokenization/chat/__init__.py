"""Conversations to ids and loss masks. See docs/chats.md.

sources.py     which template: the tokenizer's own, a file, or ChatML
setup.py       joins it to a tokenizer
sandbox.py     runs it as transformers does, and notes which message each part of the text is for
turns.py       finds what the assistant wrote in that text
rendering.py   cuts the text at the template's special tokens, but not at quoted ones
encoding.py    tokenizes the pieces
prompting.py   does all that for a question to a trained model

Only `sources` is imported for plain text, which so never waits for jinja2.
"""
