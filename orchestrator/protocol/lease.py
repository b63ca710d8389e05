"""The actors, the embedded cluster and the next driver agree on these when a driver has died."""

SAVE_SECONDS = 900.0
"""An actor exits at most this long after its lease has expired, even if it is still saving."""
HOLDERS_LOCK, CLUSTER_ENDING = "leases.lock", "cluster-ending"
"""These files are in Ray's session folder. Each actor with a lease holds a shared lock on the
first. The embedded cluster creates the second when its driver has died, and waits for that lock."""
CLUSTER_LOCK = "-cluster"
"""The embedded cluster holds the run folder's lock with this suffix until it has ended."""
