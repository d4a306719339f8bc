# FORWARD: this whole package. Each module says what to use.
