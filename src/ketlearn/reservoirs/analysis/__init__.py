"""What a reservoir can compute: its capacity, and the members that suit a task."""
