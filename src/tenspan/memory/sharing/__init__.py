"""Memory that several processes on one machine use."""
