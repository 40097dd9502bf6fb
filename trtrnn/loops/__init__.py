"""Lifting the time loops that users have already written. docs/architecture.md has the plan."""
