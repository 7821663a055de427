"""Reading and writing files. `files` has the entry points, and `formats` the table of formats."""
