"""Each module or package here implements one command, apart from `setup`, which they share."""
