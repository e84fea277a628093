"""Reading zip and tar files as streams."""
