"""What more than one learner uses. No learner imports from another."""
