"""What happens before the first job: selecting a candidate for the budget, and checking its cost in a dry run."""
