"""Our own Evo 2 forward pass, and Arc's behind the same interface."""
