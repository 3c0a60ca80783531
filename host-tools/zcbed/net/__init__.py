"""Network paths in a guest: their description, set-up, holds and the wire."""
