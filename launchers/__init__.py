"""Where jobs run, behind one contract. Knows nothing of genomics."""
