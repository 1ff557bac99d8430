"""Every use of another library's private API, so that an upgrade of one is checked in one folder."""
