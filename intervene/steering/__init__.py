"""Steering: of the answers to stored prompts, of generated text, and in a user's own code."""
