"""These modules hold snapshots in Ray's object store, and recover the state from them."""
