"""request -> plan -> hits, over a snapshot. It changes nothing in the store, and builds no index of its own."""
