"""The course as handouts, a site and slides, and `ewc-nb check`."""
