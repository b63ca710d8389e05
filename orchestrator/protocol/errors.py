"""This module defines the exceptions that the engine raises and the cluster package handles."""


class GenerationCancelled(Exception):
    """The driver has cancelled this generation of process groups."""


class SnapshotDamaged(Exception):
    """A copy of a snapshot does not match its checksums. Its store no longer offers that copy."""


class SnapshotRefused(Exception):
    """A snapshot could not be stored. The message gives the reason and the remedy."""


class TrainingError(Exception):
    """Training cannot continue. The message says why, so no traceback is shown."""
