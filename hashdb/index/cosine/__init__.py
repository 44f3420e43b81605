"""Search by cosine distance, and its blend with what the labels teach. Arrays only."""
