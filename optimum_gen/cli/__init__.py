"""The commands: flags in, reports out."""
