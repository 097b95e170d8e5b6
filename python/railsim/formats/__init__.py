"""Readers and writers for the file formats that railsim supports."""
