"""From files to packed rows. Nothing here needs a device."""
