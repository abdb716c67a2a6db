"""Checks prompts, chats and settings against the model, and makes `Request`s of them."""
