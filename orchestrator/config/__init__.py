"""This package turns command-line overrides and YAML files into a typed, validated `Config`."""
