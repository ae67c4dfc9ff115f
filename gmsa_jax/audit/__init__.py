"""The audit of a system prompt: its rules in long conversations, under attack and with a compressed cache."""
