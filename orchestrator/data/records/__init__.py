"""This package interprets a record as text, token ids or a conversation."""
