"""The elastic loop: take inventory, plan, train, and start again when something happens."""
