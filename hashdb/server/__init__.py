"""The HTTP interface to a store, and its page. Only this package needs the `server` extra."""
