"""What the learner does: it schedules fragments and makes batches of them."""
