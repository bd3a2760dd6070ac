"""Every settings table that affects decisions."""
