"""The trainers: what both share, and a folder for each library."""
