"""What an engine generated: in memory, and as files."""
