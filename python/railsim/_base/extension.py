"""The compiled Rust core. Only this module imports it, so the import check has one exception."""

from railsim import _core as core

__all__ = ["core"]
