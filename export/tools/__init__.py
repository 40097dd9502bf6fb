"""The command line, the install check and Triton repositories. No lower layer imports these."""
