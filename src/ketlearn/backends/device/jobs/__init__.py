"""Sending work to a provider: services, their failures, the journal of jobs, and the account of what was spent."""
