"""Reading targets and drafters from their files."""
