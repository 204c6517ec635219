"""The damage report: its model, summary, JSON and HTML."""
