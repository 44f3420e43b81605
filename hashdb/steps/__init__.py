"""What each `Store` method does, by calling on chunks, learners, search and storage in turn."""
