"""This package chooses a layout. It imports neither torch nor Ray. Start at `choose.choose`."""
