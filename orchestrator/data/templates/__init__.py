"""This package renders a conversation with its chat template, and finds its targets."""
