"""These modules turn a config into what a run needs before its first step."""
